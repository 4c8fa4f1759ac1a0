import os
import tempfile

import posteval  # noqa: F401  (turns telemetry off before any library is imported)

# Tests never touch the user's own Prefect profile, server or cache, nor ask a cloud for credentials.
_home = tempfile.TemporaryDirectory(prefix="posteval-tests-", ignore_cleanup_errors=True)
os.environ.pop("PREFECT_API_URL", None)
os.environ.update(
    PREFECT_HOME=f"{_home.name}/prefect",
    POSTEVAL_CACHE=f"{_home.name}/cache",
    AWS_EC2_METADATA_DISABLED="true",
)
