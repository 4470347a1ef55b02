"""Takes over a quarter off the time that a test's Python needs to import torch and to exit.

That time goes to the garbage collector, which searches the libraries' objects again and again.
Young objects are still collected as usual, and `gc.collect()` still collects everything.
"""

import atexit
import gc
import sys


@atexit.register
def _skip_the_last_search():
    if "torch" in sys.modules:
        gc.freeze()


gc.set_threshold(*gc.get_threshold()[:2], 10**6)
