"""Run the benchmark in the QEMU guest: the RPM, under the systemd cgroup driver."""

import argparse
import sys

import boot
from support import guests

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peer")
parser.add_argument("--rounds", type=int, default=30)
options = parser.parse_args()
peer = options.peer
script = f"{guests.PYTHON} /payload/benchmarks/bench.py starts through_cri --systemd --brief"
script += f" --rounds {options.rounds}"
script += " --peer /payload/extra" if peer else ""
boot.GUESTS["bench"] = ("6.12", "selinux=0", "")
sys.exit(boot.run_scripts({"bench": script}, [peer] if peer else [], cores=2))
