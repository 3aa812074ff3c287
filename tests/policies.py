"""The bundled default policy, without Hydra."""

from functools import cache

import msgspec

from launcher.policy.rules import Policy
from launcher.shared.paths import bundled
from launcher.util import yamlfile


@cache
def default_policy():
    return msgspec.convert(yamlfile.read(bundled("conf") / "policy" / "default.yaml"), Policy)
