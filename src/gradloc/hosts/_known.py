"""The host that a log names, for advice in its words. No torch."""

from dataclasses import fields

from gradloc._diagnose.advice import Host
from gradloc._record import Setup
from gradloc._settings import Settings
from gradloc.hosts._trl_host import SwiftHost, TrlHost
from gradloc.hosts._trl_other_hosts import GrpoLogHost, OtherLogHost, RlooHost, RlooLogHost
from gradloc.hosts._verl_host import PluginHost, VerlHost

_ON_TRL = (TrlHost, RlooHost, GrpoLogHost, RlooLogHost, OtherLogHost)
_HOSTS = {each.KIND: each for each in (VerlHost, PluginHost, *_ON_TRL, SwiftHost)}


def host_for(setup: Setup) -> Host:
    """A host that this release does not know gets advice in words alone."""
    known = {each.name for each in fields(Settings)}
    try:
        settings = Settings(**{name: value for name, value in (setup.settings or {}).items() if name in known})
    except ValueError:  # a later release wrote a value that this one lacks
        settings = Settings()
    host = _HOSTS.get(setup.host, Host)(setup.host, settings)
    host.config, host.watched = dict(setup.config), setup.settings is not None
    host.from_its_log = not host.watched
    host.rate.peaks = setup.configured_rates, setup.rates
    return host
