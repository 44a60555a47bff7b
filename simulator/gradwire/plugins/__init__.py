"""The contracts that an author implements, with a file for each kind of plugin.

Plugins are frozen dataclasses. Their fields are their config keys, and they keep no state on `self`:
the server's state lives in `group.state` and the workers' in `group.local`, where checkpoints find it.
"""
