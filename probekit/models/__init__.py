"""Model adapters, hook points and edits."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["edits"])  # for `probekit.edits`
