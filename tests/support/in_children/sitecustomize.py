"""Notes each fault that our guard hides in a child process, for `conftest.faults`.

Every Python that a test starts imports this module.
"""

import logging
import os


def note(record):
    if record.getMessage().startswith("otel-agent: internal"):
        with open(os.environ["FAULTS_FILE"], "a") as file:
            print(record.getMessage(), file=file)
    return True


logging.getLogger("otel_agent").addFilter(note)  # a handler would keep warnings from stderr
