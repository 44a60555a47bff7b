from .config import Config as Config
from .loading import load_config as load_config
from .report.frames import load_runs as load_runs
from .runner import run as run
from .sweep.launch import run_sweep as run_sweep
