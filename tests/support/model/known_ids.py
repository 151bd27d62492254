"""The record ids that may be disclosed to each rep's device."""

from collections import defaultdict

from tests.support.model.access import Access
from tests.support.model.reference_model import get_identity
from tests.support.model.types import get_type_name


class KnownIds:
    """Gaining an initiative or a report discloses the ids it once contained. Losing it stops further disclosure."""

    def __init__(self):
        self.ids_by_rep = defaultdict(set)
        # Every id that has existed: overall, per initiative, and per owner or collaborator.
        self._all_ids = set()
        self._by_initiative = defaultdict(set)
        self._by_participant = defaultdict(set)

    def record_commit(self, model):
        """Add the ids that `model` discloses. Call this after each commit."""
        public_ids = set()
        for identity_key in [*map(get_identity, model.records.values()), *model.trash]:
            root = model.get_former_root(identity_key)
            self._all_ids.add(identity_key[0])
            if get_type_name(root["id"]) == "Initiative":
                self._by_initiative[get_identity(root)].add(identity_key[0])
            elif get_type_name(root["id"]) == "SalesQuota":
                self._by_participant[root["repId"]].add(root["id"])
            else:
                public_ids.add(identity_key[0])
        collaborators = model.get_collaborators()
        for initiative in model.get_all("Initiative"):
            for rep_id in [initiative["repId"], *collaborators.get(initiative["id"], ())]:
                self._by_participant[rep_id] |= self._by_initiative[get_identity(initiative)]
        for rep in model.get_all("Rep"):
            access = Access(model, rep["id"])
            self.ids_by_rep[rep["id"]].update(
                public_ids, *(self._by_participant[subordinate_id] for subordinate_id in access.subtree_rep_ids)
            )
            if access.is_admin:
                self.ids_by_rep[rep["id"]] |= self._all_ids
