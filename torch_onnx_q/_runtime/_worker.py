"""This script is the child process. It loads one driver, and neither torch nor this package."""

import os
import pickle
import runpy
import sys


def main() -> None:
    """Answer requests. The first makes the driver, and each later one names a method of it."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the runtime prints must not be taken for a reply.
    driver = None
    reply: tuple[tuple[str, str] | None, object]
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            if driver is None:
                driver = runpy.run_path(request)["Driver"](*args)
                reply = None, str(driver.version)
            else:
                reply = None, getattr(driver, request)(*args, **kwargs)
        except Exception as error:
            reply = (str(error), type(error).__name__), None
        pickle.dump(reply, replies, protocol=5)
        replies.flush()


if __name__ == "__main__":
    main()
