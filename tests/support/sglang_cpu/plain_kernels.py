"""Plain torch in place of the few kernels that a dense model and a chain of drafts need.

SGLang fixes each name and its arguments. Results are written into the tensors that are passed.
"""

import ctypes

import torch
from torch.nn.functional import scaled_dot_product_attention


def _attend(queries, keys, values, slots, scale, mask=None):
    keys, values = (each[slots.long()].transpose(0, 1) for each in (keys, values))
    return scaled_dot_product_attention(
        queries.transpose(0, 1), keys, values, attn_mask=mask, scale=scale, enable_gqa=True
    ).transpose(0, 1)


def extend_attention_cpu(
    q, _k, _v, out, keys, values, _ks, _vs, table, rows, lengths, counts, starts, _most, scale, *_
):
    for row, length, count, at in torch.stack([rows, lengths, counts, starts], 1).tolist():
        mask = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        new = slice(at, at + count)
        out[new] = _attend(q[new], keys, values, table[row, :length], scale, mask)


def decode_attention_cpu(
    q, keys, values, _ks, _vs, out, k, v, slots, _scratch, table, rows, lengths, scale, *_
):
    if k is not None:
        keys[slots], values[slots] = (each.view(-1, *keys.shape[1:]) for each in (k, v))
    for at, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        out[at : at + 1] = _attend(q[at : at + 1], keys, values, table[row, :length], scale)


def build_draft_decode_metadata_cpu(table, rows, _lengths, topk, _steps, _width):
    assert topk == 1
    return table[rows]


def _spans(rows, starts, ends):
    at = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=False):
        yield (row, slice(start, end)), slice(at, at + end - start)
        at += end - start


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _width):
    for there, here in _spans(rows, starts, ends):
        table[there] = slots[here]


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, _width):
    for there, here in _spans(rows, starts, ends):
        slots[here] = table[there]


def assign_draft_cache_locs_contiguous_cpu(rows, table, lengths, slots, width, topk, steps):
    ends = lengths + topk * steps
    assign_extend_cache_locs_cpu(rows, table, lengths, ends, slots.view(-1), width)


def fill_bonus_tokens_cpu(tokens, counts, bonus, stride):
    bonus.copy_(tokens.reshape(-1)[torch.arange(len(counts)) * stride + counts - 1])


def fill_accept_out_cache_loc_cpu(index, slots, out):
    kept = index[index >= 0].long()
    out[: len(kept)] = slots[kept]


def build_tree_kernel_efficient_cpu(
    _parents, _chosen, lengths, _mask, positions, index, child, sibling, topk, _steps, size, _mode
):
    assert topk == 1
    step = torch.arange(size)
    positions.copy_((lengths[:, None] + step).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))
    child.copy_(torch.where(step + 1 < size, step + 1, -1))
    sibling.fill_(-1)


def verify_tree_greedy_cpu(
    predicts,
    accept_index,
    accept_token_num,
    candidates,
    retrive_index,
    retrive_next_token,
    retrive_next_sibling,
    target_predict,
):
    wanted = target_predict.flatten()
    for row in range(len(candidates)):
        last = accept_index[row, 0] = retrive_index[row, 0]
        count, node = 0, retrive_next_token[row, 0]
        while node != -1 and count + 1 < accept_index.shape[1]:
            if candidates[row, node] != wanted[last]:
                node = retrive_next_sibling[row, node]
                continue
            predicts[last] = wanted[last]
            count += 1
            last = accept_index[row, count] = retrive_index[row, node]
            node = retrive_next_token[row, node]
        accept_token_num[row], predicts[last] = count, wanted[last]


def copy_all_layer_kv_cache_cpu(pointers, strides, target, source):
    for base, size in zip(pointers.tolist(), strides.tolist(), strict=True):
        rows = [ctypes.string_at(base + at * size, size) for at in source.tolist()]
        for at, row in zip(target.tolist(), rows, strict=True):
            ctypes.memmove(base + at * size, row, size)


def murmur_hash32_cpu(seeds, positions, columns):
    """Not that hash, but all that sampling needs of it: noise that a seed and a position fix."""
    rows = []
    for key in zip(seeds.tolist(), positions.tolist(), strict=True):
        generator = torch.Generator().manual_seed(hash(key))
        rows.append(torch.randint(1 << 32, columns.shape, generator=generator))
    return torch.stack(rows)
