"""Calls on a thread with a small stack."""

import threading
from concurrent.futures import ThreadPoolExecutor


def on_small_stack(kilobytes, function, /, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(1024 * kilobytes)
        try:
            future = pool.submit(function, *args, **kwargs)
        finally:
            threading.stack_size(usual)
        return future.result()
