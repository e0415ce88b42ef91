"""The C++ operators of vLLM's CPU back end, written plainly in PyTorch. Arguments are in vLLM's order."""

import torch
import torch.nn.functional as F


def map_slots(starts, positions, block_table, slots, block_size):
    request = torch.repeat_interleave(starts.diff().long())
    position = positions[: len(request)]
    slots[: len(request)] = block_table[request, position // block_size].long() * block_size + position % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_):
    """The caches are [blocks, heads, block size, dim]."""
    real = slots >= 0
    block, offset = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    key_cache[block, :, offset], value_cache[block, :, offset] = key[: len(slots)][real], value[: len(slots)][real]


def attend(
    query, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, table, softcap, _plan, sinks, *_
):
    assert causal and alibi is None
    for index, length in enumerate(lengths.tolist()):
        rows = slice(int(starts[index]), int(starts[index + 1]))
        queries = query[rows].transpose(0, 1).float()
        heads, count, _ = queries.shape
        first = 0 if window == -1 else max(0, length - count - window + 1)  # earlier blocks may have been freed
        positions = torch.arange(first, length)
        block, offset = table[index, positions // key_cache.shape[2]], positions % key_cache.shape[2]
        key, value = (
            cache[block, :, offset].transpose(0, 1).repeat_interleave(heads // cache.shape[1], 0).float()
            for cache in (key_cache, value_cache)
        )
        scores = queries @ key.mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distance = torch.arange(length - count, length)[:, None] - positions
        scores.masked_fill_((distance < 0) | (distance >= (length if window == -1 else window)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks[:, None, None].float())
        out[rows] = ((scores - total).exp() @ value).transpose(0, 1)


def gumbel_argmax(logits, seeds):
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    noise = torch.stack([torch.empty(logits.shape[1]).exponential_(generator=generator) for generator in generators])
    return (logits - noise.log()).argmax(-1)


def run_experts(out, inputs, gate_up, down, gate_up_bias, down_bias, weights, chosen, is_weighted, activation, _isa):
    assert not is_weighted
    total = torch.zeros_like(out)
    for expert in chosen.unique().tolist():
        token, choice = torch.where(chosen == expert)
        hidden = F.linear(inputs[token], gate_up[expert], None if gate_up_bias is None else gate_up_bias[expert])
        result = F.linear(_gated(hidden, activation), down[expert], None if down_bias is None else down_bias[expert])
        total.index_add_(0, token, (result * weights[token, choice, None]).to(out.dtype))
    out.copy_(total)


def _gated(hidden, activation):
    if activation == "swigluoai":  # gpt-oss's: the halves are interleaved, and clamped
        gate = hidden[:, 0::2].clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (hidden[:, 1::2].clamp(-7, 7) + 1)
    gate, up = hidden.chunk(2, -1)
    return up * {"silu": F.silu(gate), "gelu_tanh": F.gelu(gate, approximate="tanh")}[activation]


def convolve_step(inputs, states, weight, bias, activation, slots, starts, _padding_slot):
    """One token of each sequence. `states` is [slots, channels, width - 1]."""
    assert starts is None or bool((starts.diff() == 1).all())
    slots = slots.flatten()
    window = torch.cat([states[slots], inputs[:, :, None]], -1)
    states[slots] = window[:, :, 1:]
    result = (window * weight).sum(-1)
    if bias is not None:
        result += bias
    return {None: result, "silu": F.silu(result)}[activation]


def delta_gates(A_log, a, b, dt_bias):
    """The log of each token's decay, and the strength of its write."""
    return (-A_log.exp() * F.softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(query, key, value, log_decay, beta, states, _keeps_state, starts, heads_first, normalizes, slots, *_):
    """The gated delta rule. Inputs are [1, tokens, heads, dim], and `states` [slots, heads, key dim, value dim]."""
    assert normalizes and not heads_first
    query, key = (
        (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)).repeat_interleave(value.shape[2] // x.shape[1], 1)
        for x in (query[0], key[0])
    )
    out = torch.empty_like(value)
    for sequences, tokens in _time_steps(starts):
        state = states[slots[sequences]] * log_decay[0, tokens, :, None, None].exp()
        error = value[0, tokens] - torch.einsum("shk,shkv->shv", key[tokens], state)
        state += torch.einsum("shk,shv,sh->shkv", key[tokens], error, beta[0, tokens])
        out[0, tokens] = torch.einsum("shk,shkv->shv", query[tokens], state) * key.shape[-1] ** -0.5
        states[slots[sequences]] = state
    return out, states


def delta_rule_step(A_log, dt_bias, query, key, value, a, b, states, slots, starts, normalizes, *_):
    gates = delta_gates(A_log, a, b, dt_bias)
    out, _ = delta_rule(query, key, value, *gates, states, True, starts, False, normalizes, slots)
    return out.transpose(0, 1)


def mamba_scan(out, states, x, dt, A, B, C, D, z, starts, chunk_states=None, _chunk_starts=None):
    """Mamba2's recurrence. `x` is [tokens, heads, dim], and `states` [sequences, heads, dim, state size]."""
    assert z is None and chunk_states is None
    B, C = (groups.repeat_interleave(x.shape[1] // groups.shape[1], 1) for groups in (B, C))
    for sequences, tokens in _time_steps(starts):
        state = states[sequences] * (dt[tokens] * A).exp()[:, :, None, None]
        state += torch.einsum("sh,shd,shn->shdn", dt[tokens], x[tokens], B[tokens])
        out[tokens] = torch.einsum("shdn,shn->shd", state, C[tokens]) + D[:, None] * x[tokens]
        states[sequences] = state


def mamba_step(states, x, dt, A, B, C, D, z, dt_bias, softplus, slots, new_slots, _null_slot, out, accepted, _starts):
    """One token of each sequence. vLLM has expanded each head's dt, A and D to the shape of its state."""
    assert softplus and accepted is None
    state = states[slots.flatten()]
    dt = F.softplus(dt + dt_bias)[:, :, 0]
    mamba_scan(out, state, x, dt, A[:, 0, 0], B, C, D[:, 0], z, torch.arange(len(x) + 1))
    states[(slots if new_slots is None else new_slots).flatten()] = state


def _time_steps(starts):
    """For each position, the sequences that reach it, and their tokens there."""
    lengths = starts.diff()
    for position in range(int(lengths.max())):
        (sequences,) = torch.where(lengths > position)
        yield sequences, starts[sequences] + position


OPERATORS = {
    "init_cpu_memory_env": lambda *_: None,
    "get_scheduler_metadata": lambda *_: torch.empty(0),
    "cpu_attn_has_isa": lambda *_: False,
    "compute_slot_mapping_kernel_impl": map_slots,
    "cpu_attn_reshape_and_cache": write_cache,
    "cpu_attention_with_kv_cache": attend,
    "fused_gumbel_argmax": gumbel_argmax,
    "greedy_argmax": lambda logits: logits.argmax(-1),
    "prepack_moe_weight": lambda weight, packed, _isa: packed.copy_(weight),
    "cpu_fused_moe": run_experts,
    "causal_conv1d_update_cpu_vec": convolve_step,
    "fused_gdn_gating_cpu": delta_gates,
    "chunk_gated_delta_rule_cpu": delta_rule,
    "fused_sigmoid_gating_delta_rule_update_cpu": delta_rule_step,
    "mamba_chunk_scan_fwd_cpu": mamba_scan,
    "selective_state_update_cpu": mamba_step,
}
