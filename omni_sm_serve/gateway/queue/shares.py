"""Shares a limit among tenants, so that one who has reached it does not shut out the others."""

from collections import Counter


class Shares:
    """Counts what each tenant holds. Callers without a tenant count as one."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._held: Counter[str | None] = Counter()

    def add(self, tenant: str | None, amount: int) -> None:
        self.total += amount
        self._held[tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]

    def has_room(self, tenant: str | None, amount: int = 1) -> bool:
        """Returns whether the amount fits the limit, or else twice the limit for a tenant below its equal share.

        What the others hold has been accepted, and cannot be taken from them.
        """
        if self.total + amount <= self.limit:
            return True
        tenants = len(self._held) + (tenant not in self._held)
        return tenants > 1 and self._held[tenant] * tenants < self.limit and self.total + amount <= 2 * self.limit
