"""Runs a command on the emulator: python -m tests.support.emulator [--sm 75] [--driver 12.8] [--idle] COMMAND..."""

import argparse
import os

from tests.support.emulator.device import Pose

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sm", type=int, default=90, help="the compute capability, as in sm_90")
parser.add_argument("--driver", default="13.0", help="the version of CUDA that the driver supports")
parser.add_argument("--idle", action="store_true", help="launches do nothing, so that the host's time can be measured")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
major, minor = map(int, options.driver.split("."))
pose = Pose(divmod(options.sm, 10), 1000 * major + 10 * minor, is_idle=options.idle)
os.execvpe(options.command[0], options.command, os.environ | pose.environment())
