"""[covariance]"""

from posteval.core.config.base import Section


class Covariance(Section):
    endpoints: str
