"""GRIT's attention, with a key-value cache that a photo's beams share.

Tokens travel as one flat list [M, width], so linear layers spend nothing on padding. Only for
attention are they laid out in groups, by a `Rows`: a group is a caption, or all of a photo's.

In beam search each step adds one slot per hypothesis to the photo's keys, and a hypothesis
carries a mask of the slots that were its ancestors'. So reordering the beam copies no keys.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from affection_lib.models.batches import Rows

KeysAndValues = tuple[Tensor, Tensor]  # each [groups, heads, L, size]


def causal(real: Tensor, new: int) -> Tensor:
    """[groups, L] flags of real tokens, to what the last `new` may see: [groups, 1, new, L]."""
    times = torch.arange(real.shape[1], device=real.device)
    return real[:, None, None] & (times <= times[-new:, None])


def branch(ancestors: Tensor, rows: Rows, photos: int) -> tuple[Tensor, Tensor]:
    """Give each hypothesis a new slot: its ancestors [N, L + slots], and them as a photo's mask."""
    own = rows.slot[:, None] == torch.arange(rows.slots, device=rows.slot.device)
    ancestors = torch.cat([ancestors, own], dim=1)
    return ancestors, rows.spread(ancestors, photos, True)[:, None]  # a blind slot would give NaN


def attend(queries: Tensor, memory: KeysAndValues, rows: Rows, mask: Tensor | None) -> Tensor:
    """Each query [M, heads, size] over its group's memory: [M, heads * size]."""
    grouped = _group(queries, rows, len(memory[0]))
    return rows.pick(mix(grouped, *memory, mask))


def mix(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention, from [groups, heads, slots, size] to [groups, slots, heads * size]."""
    if queries.is_cpu and queries.requires_grad:  # there the fused kernel's backward pass is slow
        mixed = _weights(queries, keys, mask) @ values
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask)
    return mixed.transpose(1, 2).flatten(2)


def weights(queries: Tensor, keys: Tensor, rows: Rows) -> Tensor:
    """The attention behind `attend`, averaged over heads: [groups, slots, L]."""
    return _weights(_group(queries, rows, len(keys)).float(), keys.float(), None).float().mean(1)


@dataclass
class KVCache:
    """Per layer, the keys and values of the tokens read so far."""

    layers: dict[int, KeysAndValues] = field(default_factory=dict)

    def add(
        self, layer: int, keys: Tensor, values: Tensor, rows: Rows, groups: int
    ) -> KeysAndValues:
        """Append the new tokens' [M, heads, size], and give all that the layer now holds."""
        keys, values = _group(keys, rows, groups), _group(values, rows, groups)
        if earlier := self.layers.get(layer):
            keys, values = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
        self.layers[layer] = keys, values
        return keys, values


def _weights(queries: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    """[groups, heads, slots, L]"""
    match = (queries * keys.shape[3] ** -0.5) @ keys.mT
    if mask is not None:
        match = match + torch.where(mask, 0, -torch.inf).to(match)
    return match.softmax(3)


def _group(tokens: Tensor, rows: Rows, groups: int) -> Tensor:
    """[M, heads, size] to [groups, heads, slots, size]."""
    grid = tokens.new_zeros(groups * rows.slots, *tokens.shape[1:])
    grid = grid.index_copy_(0, rows.photo * rows.slots + rows.slot, tokens)
    return grid.unflatten(0, (groups, rows.slots)).transpose(1, 2)
