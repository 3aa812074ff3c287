"""The bundled default policy, without Hydra."""

from functools import cache

import msgspec

from launcher import yamlfile
from launcher.layout import bundled
from launcher.policy.model import Policy


@cache
def default_policy():
    return msgspec.convert(yamlfile.read(bundled("conf") / "policy" / "default.yaml"), Policy)
