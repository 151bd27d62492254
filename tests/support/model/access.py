"""One rep's read and write permissions at one commit."""

from tests.support.model.types import PARENT, get_type_name


class Access:
    """In each method, `root` is the initiative or customer above `record`, or else `record` itself."""

    def __init__(self, model, rep_id):
        self.rep_id = rep_id
        # A later rep that reuses the id is a different author.
        self.author = [rep_id, model.records[rep_id]["created"]]
        self.is_admin = model.records[rep_id]["role"] == "ADMIN"
        self.subtree_rep_ids = {
            rep["id"] for rep in model.get_all("Rep") if rep_id in model.get_manager_chain(rep["id"])
        }
        self._collaborators = model.get_collaborators()
        initiatives = [
            model.records[id] for id, rep_ids in self._collaborators.items() if rep_ids & self.subtree_rep_ids
        ]
        # Stored by identity and including owned initiatives: a batch may reassign one or reuse its id.
        self._collaborations = {(root["id"], root["created"]) for root in initiatives}
        self.shared_ids = {root["id"] for root in initiatives if not self.owns(root)}

    def collaborates_on(self, root):
        return (root["id"], root.get("created")) in self._collaborations

    def owns(self, root):
        return self.is_admin or (root.get("repId") or root.get("ownerId")) in self.subtree_rep_ids

    def can_read(self, root):
        is_private = get_type_name(root["id"]) in ("Initiative", "SalesQuota")
        return not is_private or self.owns(root) or self.collaborates_on(root)

    def is_author(self, record):
        return record.get("author") == self.author

    def can_create(self, record, root):
        type_name = get_type_name(record["id"])
        if type_name == "SalesQuota":
            return self.is_admin or (self.owns(root) and root["repId"] != self.rep_id)
        if type_name == "Contact" or self.owns(root):
            return True
        return type_name in PARENT and self.collaborates_on(root)

    def can_update(self, record, root):
        match get_type_name(record["id"]):
            case "Contact":
                return self.is_author(record) or self.owns(root)
            case "Activity":
                return self.is_admin or (self.is_author(record) and self.can_read(root))
        return self.can_create(record, root)

    def can_delete(self, record, root):
        if get_type_name(record["id"]) == "Project":
            return self.owns(root)
        return self.can_update(record, root)

    def get_relationship(self, root):
        """Return the rep's relationship to the initiative `root`, which determines its access."""
        if self.is_admin:
            return "admin"
        if self.owns(root):
            return "owner" if root["repId"] == self.rep_id else "owner's manager"
        if self.rep_id in self._collaborators.get(root["id"], ()):
            return "collaborator"
        return "collaborator's manager" if root["id"] in self.shared_ids else "outsider"
