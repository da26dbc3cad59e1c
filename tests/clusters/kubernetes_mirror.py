"""Refreshes mirrors on request, from inside the test cluster's network, where pytest is not."""

import functools
import json
import sys
from pathlib import Path

from ftjobs.api._access import access_to
from ftjobs.errors import FtjobsError
from ftjobs.history.logs import ALL_LOGS
from ftjobs.history.rundir import RunDir

if __name__ == "__main__":
    access = functools.cache(access_to)
    for line in sys.stdin:
        path, logs = json.loads(line)
        try:
            access(RunDir(Path(path))).refresh(ALL_LOGS if logs else None)
            print(flush=True)
        except FtjobsError as error:
            print(json.dumps(str(error)), flush=True)
