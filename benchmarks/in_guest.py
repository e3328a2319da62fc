"""Run the benchmark in the QEMU guest: the RPM, under the systemd cgroup driver."""

import argparse
import sys

import boot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peer")
peer = parser.parse_args().peer
script = "python3 /payload/benchmarks/bench.py starts --systemd --rounds 30"
script += " --peer /payload/extra" if peer else ""
sys.exit(boot.run_scripts({"cluster": script}, [peer] if peer else []))
