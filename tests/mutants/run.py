"""Drive cosmic-ray. It changes files on disk, so hooks that runtimes start are mutants too.

A mutant that survived is tried again at the next run, with the tests as they are then.
"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from subprocess import run

import tomlkit
from cosmic_ray.work_db import use_db
from cosmic_ray.work_item import TestOutcome, WorkerOutcome, WorkResult

BIN = Path(sys.executable).parent
# The modules of each area, and the tests that bear on them, the quickest first.
AREAS = {
    "core": ("core model/rules.py", "unit/test_{core,kubelet,policy,ids,nri_parity}.py"),
    "parsers": (
        "model/spec.py oci/arguments.py host/kubelet.py vendors/nvidia/selection.py",
        "unit/test_{core,arguments,kubelet,ids,mig_ids,policy}.py",
    ),
    "cgroup": ("apply/cgroup", "containers/test_cgroups.py"),
    "nri": ("nri", "unit/test_nri_{wire,plugin,parity}.py"),
}
# Each operator is swapped for its nearest neighbour only. The others add nothing but hours.
KEPT = """AddNot AndWithOr OrWithAnd TrueWithFalse FalseWithTrue BreakWithContinue ContinueWithBreak
ZeroIterationForLoop ExceptionReplacer Delete_Not Operator_Eq_NotEq Operator_NotEq_Eq
Operator_Lt_LtE Operator_LtE_Lt Operator_Gt_GtE Operator_GtE_Gt Operator_Is_IsNot Operator_IsNot_Is
Operator_Add_Sub Operator_Sub_Add Operator_BitAnd_BitOr"""


def measure(area):
    modules, tests = AREAS[area]
    pytest = f"{BIN}/pytest -xq -p no:cacheprovider -p no:xdist tests/{tests}"
    settings = {
        "module-path": [f"src/gpuhook/{name}" for name in modules.split()],
        "test-command": f"bash -c '{pytest}'",
        "timeout": 60.0,
        "distributor": {"name": "local"},
    }
    Path(config := f"{area}.toml").write_text(tomlkit.dumps({"cosmic-ray": settings}))
    run([BIN / "cosmic-ray", "baseline", config], check=True)
    if not Path(session := f"{area}.sqlite").exists():
        run([BIN / "cosmic-ray", "init", config, session], check=True)
    with use_db(session) as db:
        for item in db.pending_work_items:
            if not item.mutations[0].operator_name.endswith(tuple(KEPT.split())):
                db.set_result(item.job_id, WorkResult(WorkerOutcome.SKIPPED))
    with closing(sqlite3.connect(session)) as db, db:
        db.execute("delete from work_results where test_outcome = 'SURVIVED'")
    run([BIN / "cosmic-ray", "exec", config, session], check=True)
    with use_db(session) as db:
        tried = [(item, result) for item, result in db.completed_work_items if result.test_outcome]
    survivors = [row for row in tried if row[1].test_outcome == TestOutcome.SURVIVED]
    for item, result in survivors:
        (change,) = item.mutations
        line = next(line for line in result.diff.splitlines()[3:] if line.startswith("+ "))
        print(f"{change.module_path}:{change.start_pos[0]}: {line[1:].strip()}")
    print(f"{area}: the tests notice {len(tried) - len(survivors)} of {len(tried)}", flush=True)


for name in sys.argv[1:] or AREAS:
    measure(name)
