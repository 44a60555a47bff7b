"""Sizes, bandwidths and durations, as people write them."""

import pickle
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire import Bandwidth, ConfigError, Seconds, Size

seeded = settings(derandomize=True, deadline=None, database=None)
PREFIXES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


@pytest.mark.parametrize(
    ("kind", "texts", "expected"),
    [
        (Bandwidth, ["10 Gbit/s", "10Gbps", "10 gbps", "10 Gb/s", "10gbit", "1e10 bit/s"], 1.25e9),
        (Bandwidth, ["1.25 GB/s", "1.25GBps", "1_250 MB/sec", " 10\u00a0gigabits per second "], 1.25e9),
        (Bandwidth, ["1 MiB/s", "8 Mibit/s"], 1_048_576),
        (Size, ["16 GiB", "16GIB", "16_384 MiB"], 17_179_869_184),
        (Size, ["1.5 kB", "1.5KB", "12 kbit", "1500 bytes", ".0015 megabytes"], 1500),
        (Seconds, ["50 us", "50µs", "50 μs", "0.05 ms", "5e-5 s", "50 microseconds"], 5e-5),
        (Seconds, ["90 min", "1.5h", "1.5 Hours", "90m", "5400 secs"], 5400),
        (Seconds, [0, "0", "0 ms"], 0),
    ],
)
def test_spellings_of_one_quantity_agree(kind, texts, expected):
    assert [kind(text) for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize(
    ("kind", "texts", "message"),
    [
        (Bandwidth, ["10 gb/s", "10 GBPS", "100 mb/s", "100 mb/S", "100 mb per second"], "bits or bytes"),
        (Size, ["16 gb", "16 Gb"], "bits or bytes"),
        (Bandwidth, [1e9, "100"], "has no unit"),
        (Bandwidth, ["1 GB", "10G", "5 ms"], "unknown unit"),
        (Size, ["1 GB/s", "1.2.3 GB"], "unknown unit"),
        (Size, ["1,5 GB", "1,000 MB"], "comma"),
        (Seconds, ["-1 s", "nan s", "inf", "", True, None], "expected a number and a unit"),
        (Seconds, ["1e999 s", "1e99999999 s"], "too large"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(kind, texts, message):
    for text in texts:
        with pytest.raises(ConfigError, match=message):
            kind(text)


@seeded
@given(st.decimals(0, 10**6, places=3), st.sampled_from(list(PREFIXES)), st.sampled_from(["", " "]))
def test_a_byte_is_eight_bits_in_every_spelling(number, prefix, space):
    amount, start = Fraction(number) * PREFIXES[prefix], f"{number}{space}{prefix}"
    for unit in ("B/s", "Bps", "byte/s", "Bytes per second"):
        assert Bandwidth(start + unit) == float(amount)
    for unit in ("bit/s", "bps", "bit", "Bits/sec"):
        assert Bandwidth(start + unit) == float(amount / 8)
    assert (Size(start + "B"), Size(start + "bit")) == (float(amount), float(amount / 8))


@seeded
@given(st.sampled_from([Size, Bandwidth, Seconds]), st.floats(0, 1e18))
def test_what_is_printed_or_pickled_reads_back_exactly(kind, value):
    quantity = kind.of(value)
    assert kind(str(quantity)) == value
    assert repr(pickle.loads(pickle.dumps(quantity))) == repr(quantity)
    if value > 1e-300:
        assert kind(quantity.brief().replace(",", "")) == pytest.approx(value, rel=0.03)


@settings(seeded, max_examples=300)
@given(st.sampled_from([Size, Bandwidth, Seconds]), st.text("0123456789._,e-+ kKMGiBbtps/", max_size=10))
def test_any_text_gives_a_finite_quantity_or_a_config_error(kind, text):
    try:
        assert 0 <= kind(text) < float("inf")
    except ConfigError as error:
        assert str(error)


def test_brief_forms():
    assert Size.of(44_695_848).brief() == "44.7 MB"
    assert Bandwidth("125 MB/s").brief() == "1 Gbit/s"
    assert [Seconds.of(value).brief() for value in (0.0049, 150, 9000)] == ["4.9 ms", "2.5 min", "2.5 h"]
