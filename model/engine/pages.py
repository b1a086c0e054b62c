"""Who holds which page of the cache, and which pages still hold a prefix that a later prompt can reuse.

A page is filed under its tenant and every token up to its last. Keys and values depend on nothing else,
so reusing the page gives the very bits that computing it again would.
"""

from collections import OrderedDict
from typing import NamedTuple

from model.backends.step import PAGE, Ints


class PageCopy(NamedTuple):
    source: int
    target: int


class PageReservation(NamedTuple):
    pages: list[int]
    reused: int  # tokens that need not be computed
    copy: PageCopy | None  # has to be made before they are read


def _keys(tenant: bytes, tokens: Ints, first_page: int = 0) -> list[bytes]:
    """One key a page. The last page may be only partly filled."""
    name = b"%d:%b" % (len(tenant), tenant)
    size = PAGE * tokens.itemsize
    data = name + tokens.tobytes()
    return [data[: start + size] for start in range(len(name) + first_page * size, len(data), size)]


class Pages:
    """Every page is either free, held by running sequences, or idle: held by none, but worth keeping."""

    def __init__(self, count: int, most_idle: int) -> None:
        self.count = count
        self.most_idle = most_idle
        self.free = list(reversed(range(count)))
        self.holders = [0] * count
        self.idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self.page_of: dict[bytes, int] = {}
        self.keys_of: dict[int, list[bytes]] = {}

    @property
    def held(self) -> int:
        return self.count - len(self.free) - len(self.idle)

    def reserve(self, count: int, tenant: bytes, prefix: Ints) -> PageReservation | None:
        """Takes `count` pages, with as much of `prefix` already in them as can be found. None if there is no room."""
        found = []
        for key in _keys(tenant, prefix):
            if key not in self.page_of:
                break
            found.append(self.page_of[key])
        reused = min(len(found) * PAGE, len(prefix))
        shared = found[: reused // PAGE]  # a partly filled page will be written to, so it is copied instead
        already_held = sum(page not in self.idle for page in shared)
        if count - already_held > len(self.free) + len(self.idle):
            return None
        for page in shared:
            self.idle.pop(page, None)
        own = count - len(shared)
        self._forget_oldest(own - len(self.free))
        pages = shared + [self.free.pop() for _ in range(own)]
        for page in pages:
            self.holders[page] += 1
        copy = PageCopy(found[-1], pages[len(shared)]) if reused % PAGE else None
        return PageReservation(pages, reused, copy)

    def remember(self, pages: list[int], tenant: bytes, tokens: Ints, first_page: int = 0) -> None:
        """Files the pages that hold these tokens."""
        if self.most_idle:
            for page, key in zip(pages[first_page:], _keys(tenant, tokens, first_page), strict=False):
                if key not in self.page_of:
                    self.page_of[key] = page
                    self.keys_of.setdefault(page, []).append(key)

    def keep_more(self, count: int) -> None:
        """Changes how many idle pages are kept."""
        self.most_idle += count
        self._forget_oldest(len(self.idle) - self.most_idle)

    def forget(self, pages: list[int]) -> None:
        """No later prompt will reuse these pages."""
        for page in pages:
            for key in self.keys_of.pop(page, ()):
                del self.page_of[key]

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix is thus forgotten from its end
            self.holders[page] -= 1
            if not self.holders[page]:
                if page in self.keys_of:
                    self.idle[page] = None
                else:
                    self.free.append(page)
        self._forget_oldest(len(self.idle) - self.most_idle)

    def _forget_oldest(self, count: int) -> None:
        for _ in range(count):
            page = self.idle.popitem(last=False)[0]
            self.forget([page])
            self.free.append(page)
