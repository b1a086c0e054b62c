"""How each matrix product is cut up: from a table measured on the card, or by a rule that fits every card."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from model.backends.cuda.card import INTERPRETER, Card
from model.errors import UserError
from model.files import cache_folder, replacing

# By capability, since cards that share one have the same multiprocessors. That for sm_90 was measured on an H100.
SHIPPED_TABLES = {(9, 0): Path(__file__).with_name("tilings_sm90.json")}


class Product(NamedTuple):
    """[rows, k] inputs times [k, n] weights."""

    rows: int
    n: int
    k: int


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int  # steps along k whose operands are held in shared memory at once


Table = dict[Product, Tiling]


def default_tiling(product: Product, card: Card) -> Tiling:
    """Each needs at most 96 KB of shared memory: sm_86 and sm_89, which have the least, allow 99 KB."""
    if card is INTERPRETER:  # it pays by the operation, and unlike a card's, its sums depend on the tiling
        return Tiling(16, 256, 256, 4, 1)
    rows, n, k = product
    if rows > 256:
        return Tiling(128, 128, 64, 8, 3)
    if n > 16384:  # the head, which has enough columns to fill the card with wide blocks
        return Tiling(64, 128, 64, 4, 4) if rows <= 64 else Tiling(128, 128, 64, 8, 3)
    if rows <= 32:
        return Tiling(16, 16 if n <= k else 32, 256, 2, 4)
    return Tiling(64, 32, 128, 4, 4) if n <= k else Tiling(64, 64, 64, 4, 4)


def tiling_for(product: Product, card: Card, table: Table) -> Tiling:
    """The table's entry for this matrix with the fewest rows that are enough, or else the default."""
    enough = [known for known in table if known.rows >= product.rows and (known.n, known.k) == (product.n, product.k)]
    return table[min(enough)] if enough else default_tiling(product, card)


def saved_path(card: Card) -> Path:
    """Where the tuner keeps its table for this kind of card."""
    return cache_folder() / "tilings" / (re.sub(r"\W+", "-", card.name.lower()) + ".json")


def find_table(card: Card) -> Table:
    """What the owner has tuned, on top of what is shipped for this card's capability."""
    shipped = read_table(SHIPPED_TABLES[card.capability]) if card.capability in SHIPPED_TABLES else {}
    return shipped | read_table(saved_path(card))


def read_table(path: Path) -> Table:
    if not path.exists():
        return {}
    try:
        return {Product(*row[:3]): Tiling(*row[3:]) for row in json.loads(path.read_text())["rows"]}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"The tilings in {path} cannot be read: delete the file.") from error


def write_table(path: Path, table: Table) -> None:
    columns = json.dumps(Product._fields + Tiling._fields)
    rows = ",\n".join(json.dumps(product + table[product]) for product in sorted(table, key=lambda p: p[::-1]))
    with replacing(path) as partial:  # a server that starts meanwhile must not read half a table
        partial.write_text(f'{{"columns": {columns},\n"rows": [\n{rows}\n]}}\n')
