"""Worker process lifetime and BLAS thread limits."""

import os
import threading
import time
from contextlib import AbstractContextManager
from functools import cache

import psutil
from threadpoolctl import ThreadpoolController

_POLL_INTERVAL_SECONDS = 0.2
_get_thread_pool_controller = cache(ThreadpoolController)


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit BLAS to one thread: idle BLAS threads busy-wait and slow subsequent torch calls."""
    return _get_thread_pool_controller().limit(limits=1, user_api="blas")


def start_parent_watchdog(parent_id: int) -> None:
    """Start a thread that exits this process when process `parent_id` ends, even by SIGKILL."""

    def poll_parent() -> None:
        while _is_running(parent_id):
            time.sleep(_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


def _is_running(process_id: int) -> bool:
    try:
        return bool(psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
