"""posteval: what each checkpoint of an RL post-training run really did."""

import os

__version__ = "0.1.0"

# These libraries read their telemetry switches on import, and every posteval module is imported
# after this one. Child processes inherit them. A value that the user set stands.
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
