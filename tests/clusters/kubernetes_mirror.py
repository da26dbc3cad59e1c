"""Refreshes mirrors on request, from inside the test cluster's network, where pytest is not."""

import functools
import json
import sys
from pathlib import Path

from ftjobs import platforms
from ftjobs.history.rank_logs import ALL_LOGS
from ftjobs.history.run_dir import RunDir
from ftjobs.model.errors import FtjobsError

if __name__ == "__main__":
    access = functools.cache(lambda run: platforms.of_run(run).access(run))
    for line in sys.stdin:
        path, logs = json.loads(line)
        try:
            access(RunDir(Path(path))).refresh(ALL_LOGS if logs else None)
            print(flush=True)
        except FtjobsError as error:
            print(json.dumps(str(error)), flush=True)
