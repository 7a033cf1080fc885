"""The promises about ownership, stability and refusals, as checks on the model world."""

from collections import Counter
from contextlib import contextmanager

from numapin.errors import InputError, Refusal, StoreError
from numapin.placement.eligibility import eligibility
from numapin.policy.ledger import Owner
from numapin.policy.plan import make_plan
from numapin.policy.reasons import Why
from numapin.topology.cpuset import union
from tests.support.pool_promises import PoolPromises


def key_of(grant):
    return getattr(grant, "owner", None) or getattr(grant, "id", None) or grant.uid


class Promises:
    def __init__(self, world):
        self.world = world
        self.outcomes = Counter()
        self.pinned = {}
        """Exclusive CPUs and memory nodes as they were after the last step, by owner or claim uid."""
        self.may_move = set()
        """Those that the present step is allowed to move."""
        self.hotplugged = False
        self._shared_before = None
        self._pools = PoolPromises(world, self.outcomes)
        self.may_be_member = self._pools.may_be_member

    def check(self):
        self._check_ownership()
        self._pools.check(self.may_move)
        self._check_stability()
        self._check_shared_headroom()
        self.world.reporting.check_order()

    def _check_ownership(self):
        manager = self.world.manager
        ledger, plan = manager.ledger, manager.plan
        assert sum(grant.cpus.bit_count() for grant in ledger) == ledger.exclusive.bit_count()
        assert not ledger.exclusive & (plan.reserved | ~plan.machine.online)
        for entry in manager.containers():
            namespace, cpus = entry.sandbox.namespace, entry.desired.cpus
            if entry.pool == "untouched":
                assert namespace == "kube-system"
                continue
            claims = [claim for claim in ledger.claims.values() if claim.token in entry.container.claim_tokens]
            own = union(claim.cpus for claim in claims if claim.namespace == namespace)
            grant = ledger.containers.get(entry.owner)
            own |= (ledger.instance_of(grant) or grant).cpus if grant else 0
            assert cpus
            assert not cpus & ~own & (ledger.exclusive | plan.isolated)
            assert not grant or grant.cpus.bit_count() <= entry.container.resources.cpu_request // 1000
            shared, available = plan.ordinary & ~ledger.exclusive, plan.config.available_cpus or -1
            if cpus & plan.reserved and namespace != "kube-system" and shared:
                requested = sum(amount for amount, _, is_system in self._shared_requests().values() if not is_system)
                assert plan.config.shared_on_reserved, "on the reserved CPUs while shared ones are left"
                assert requested > shared.bit_count() * 1000, "on the reserved CPUs while the shared ones have room"
            assert not cpus & ~available or not (shared or plan.reserved & available), "outside availableCPUs"

    def _check_stability(self):
        ledger = self.world.manager.ledger
        lasting = {owner: grant for owner, grant in ledger.containers.items() if self._lasts(grant)}
        now = {owner: (grant.cpus, grant.mems) for owner, grant in lasting.items()}
        now |= {uid: (claim.cpus, 0) for uid, claim in ledger.claims.items()}
        for key, (cpus, mems) in self.pinned.items():
            if key not in self.may_move and (isinstance(key, str) or key.pod_uid in self.world.pods):
                if key not in now and self._was_handed_on(key, now):
                    continue
                new_cpus, new_mems = now.get(key, (0, 0))
                assert not cpus & ~new_cpus, f"{key} lost CPUs"
                # No cpuset shows which nodes an unbound container should use, so adoption chooses those again.
                adopted = key in lasting and lasting[key].unbound and lasting[key].decision.rule.kind is Why.ADOPTED
                assert adopted or not mems & ~new_mems, f"{key} lost memory nodes"
        self.pinned, self.may_move = now, set()

    def _check_shared_headroom(self):
        """A step that takes shared CPUs leaves enough of them for what the shared containers request."""
        manager = self.world.manager
        plan, requests = manager.plan, self._shared_requests()
        shared = plan.ordinary & ~manager.ledger.exclusive
        before, self._shared_before = self._shared_before, (shared, requests)
        if before is None:
            return
        shared_before, requests_before = before
        # CPUs are gone if they are offline, or replace a reserved one that is. Adopted ones were its own already.
        replacing = self.hotplugged or plan.machine.online != self.world.whole_topology.online
        gone = ~plan.machine.online | (plan.reserved if replacing else 0) | self._adopted()
        self.hotplugged = False
        if shared.bit_count() < (shared_before & ~gone).bit_count():
            # One that is entitled to CPUs of its own, and finds too few, comes to the pool after the grants before it.
            # So does the part of its request that was taken for its pod's until this step.
            counted = [
                (min(amount, requests_before[entry][0]) if entitled else amount, entitled, is_system)
                for entry, (amount, entitled, is_system) in requests.items()
                if not entitled or entry in requests_before
            ]
            due, of_system = sum(each[0] for each in counted), sum(each[0] for each in counted if each[2])
            reserved = (plan.reserved & (plan.config.available_cpus or -1)).bit_count() * 1000
            room = shared.bit_count() * 1000 + min(reserved, max(plan.config.shared_on_reserved or 0, of_system))
            assert room >= due, "a grant took the CPUs that shared containers request"
            self.outcomes["kept the headroom"] += bool(due)

    def _shared_requests(self):
        """By container id: its millicores on the shared CPUs, whether it is entitled to CPUs of its own, and whether
        it may always use the reserved ones too."""
        manager, found = self.world.manager, {}
        for entry in manager.containers():
            request = entry.container.resources.cpu_request
            if entry.pool in ("shared", "mixed"):
                entitled = eligibility(entry.sandbox, request, entry.options, manager.plan.config).pool == "exclusive"
                entitled |= self._pools.is_member(entry)
                rest = manager.ledger.containers[entry.owner].request % 1000 if entry.pool == "mixed" else request
                rest = 0 if entry.allocation.instance else rest
                if entry.allocation.decision.rule.kind in (Why.POD_REQUEST_USED, Why.AWAITS_POD_OBJECT):
                    rest = entry.allocation.member.request  # the runtime shows its pod's request, not its own
                is_system = entry.allocation.member.preferred_pool is manager.node.pools.layout.system
                assert not is_system or entry.sandbox.namespace == "kube-system"
                found[entry.container.id] = rest, entitled, is_system
        return found

    def _adopted(self):
        ledger = self.world.manager.ledger
        grants = (*ledger.containers.values(), *ledger.instances.values())
        return union(grant.portions[0] for grant in grants if grant.cpus and grant.decision.rule.kind is Why.ADOPTED)

    def _was_handed_on(self, owner, now):
        """With no Pod object, a stopped container's CPUs may go to another of its pod."""
        if isinstance(owner, str) or owner.pod_uid in (self.world.manager.pods or ()):
            return False
        pod = self.world.pods[owner.pod_uid]
        siblings = [Owner(owner.pod_uid, name) for name in pod.demands]
        return owner.container not in pod.live and any(
            now.get(each) != self.pinned.get(each) for each in siblings if each in now
        )

    def _lasts(self, grant):
        """The memory of a container on a claim is its own only for as long as the claim is."""
        pod = self.world.pods.get(grant.owner.pod_uid)
        claims = (claim for claim in self.world.claims.values() if claim.namespace == grant.namespace)
        return (
            grant.cpus or grant.instance or (pod and any(claim.token in pod.tokens and claim.cpus for claim in claims))
        )

    @contextmanager
    def request(self, may_refuse=True):
        """What is granted is stored by the time it is answered; what is refused changes nothing and says why."""
        manager, store = self.world.manager, self.world.store
        ledger, plan = manager.ledger, manager.plan
        wanted = {entry: entry.desired for entry in manager.containers()}
        try:
            yield
        except (Refusal, InputError, StoreError) as refusal:
            assert may_refuse, refusal  # noqa: PT017
            assert len(str(refusal)) > 10  # noqa: PT017
            assert (manager.ledger, manager.plan) == (ledger, plan)
            assert {entry: entry.desired for entry in manager.containers()} == wanted
            self.outcomes["refused"] += 1
        else:
            if gained := manager.ledger.exclusive & ~ledger.exclusive:
                assert not gained & ~store.ledger.exclusive
                self.outcomes["granted"] += 1

    def excuse_what_only_the_store_knew(self):
        """Without the store, the evidence is a container whose cpuset is right and is no one else's."""
        world = self.world
        live = {Owner(each.pod.sandbox.uid, each.container.name): each for each in world.containers()}
        reserved = make_plan(world.machine, world.store.config).reserved  # other than now only after a hotplug
        recognisable = self._pools.recognisable(live)
        for owner, grant in world.manager.ledger.containers.items():
            if reserved != world.manager.plan.reserved and grant.cpus:
                self.may_move.add(owner)
            each = live.get(owner)
            entry = each and world.manager.container(each.container.id)
            if grant.instance:
                if grant.instance not in recognisable or reserved != world.manager.plan.reserved:
                    self.may_move |= {owner, grant.instance}
            elif not entry or entry.allocation.degraded or not self._is_recognisable(each, entry):
                self.may_move.add(owner)

    def _is_recognisable(self, each, entry):
        request, config = entry.container.resources.cpu_request, self.world.manager.plan.config
        is_applied = each.spec[:2] == entry.desired[:2]
        others = union(other.spec.cpus for other in self.world.containers() if other is not each)
        held = self.world.manager.ledger.containers[entry.owner].cpus
        if entry.options.one_thread_per_core and self.world.machine.with_siblings(held) != held:
            return False  # no cpuset shows which idle siblings are its own
        is_announced = each.container.announced_cpus == entry.own_cpus
        still_eligible = eligibility(entry.sandbox, request, entry.options, config).pool == "exclusive"
        still_eligible &= not self.may_be_member(entry.sandbox, entry.container.name)
        return (
            is_applied
            and still_eligible
            and (is_announced or (entry.pool == "exclusive" and not entry.own_cpus & others))
        )
