from .conformance import check as check
from .rig import Rig as Rig
