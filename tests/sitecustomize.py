"""Python runs this as it starts, in each process that a test starts, since this folder is on `PYTHONPATH`.

With the default threshold, collecting garbage takes a sixth of the time that importing torch and a trainer does.
"""

import gc

gc.set_threshold(50_000)
