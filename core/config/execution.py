"""[execution]: where the work runs. Nothing here changes a result."""

import os

from pydantic import Field

from posteval.core.config.base import Section


class Execution(Section):
    workers: int = Field(default=min(8, os.cpu_count() or 1), gt=0)
