"""The batched bootstraps of `baselines.py` in PyTorch, on a GPU if there is one."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_ELEMENTS = 1 << 28


def to_device(array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.as_tensor(np.ascontiguousarray(array), device=DEVICE).to(dtype)


def draw_weight_batches(
    num_episodes: int, num_replicates: int, elements_per_replicate: int
) -> Iterator[Tensor]:
    batch_size = max(1, BATCH_ELEMENTS // max(elements_per_replicate, num_episodes))
    for start in range(0, num_replicates, batch_size):
        shape = (min(batch_size, num_replicates - start), num_episodes)
        indices = torch.randint(num_episodes, shape, device=DEVICE)
        ones = torch.ones(shape, device=DEVICE)
        yield torch.zeros(shape, device=DEVICE).scatter_add_(1, indices, ones)


def sum_rows_by_group(values: Tensor, groups: Tensor, num_groups: int) -> Tensor:
    return values.new_zeros(num_groups, values.shape[1]).index_add_(0, groups, values)


def bootstrap_tabular(
    log: SimpleNamespace, policy: np.ndarray, initial: np.ndarray, horizon: int, num_replicates: int
) -> np.ndarray:
    """Refit from the counts of each episode's unique transitions."""
    (num_states, num_actions), num_episodes = policy.shape, int(log.episode[-1]) + 1
    next_observation = np.where(log.terminated, num_states, log.next_observation)
    state, action, next_state, episode = (
        to_device(column, torch.int64)
        for column in (log.observation, log.action, next_observation, log.episode)
    )
    rewards, reward_index = to_device(log.reward).unique(return_inverse=True)
    keys = (state * num_actions + action) * (num_states + 1) + next_state
    keys, key_index = (keys * len(rewards) + reward_index).unique(return_inverse=True)
    pair = keys // len(rewards) // (num_states + 1)
    next_state = keys // len(rewards) % (num_states + 1)
    counts = torch.sparse_coo_tensor(
        torch.stack([key_index, episode]),
        torch.ones(len(episode), device=DEVICE),
        (len(keys), num_episodes),
    ).coalesce()
    counts = counts.to_dense() if counts._nnz() > 0.02 * counts.numel() else counts.to_sparse_csr()
    edge_keys = pair // num_actions * (num_states + 1) + next_state
    edges, edge_index = edge_keys.unique(return_inverse=True)
    source, destination = edges // (num_states + 1), edges % (num_states + 1)
    probability, reward = to_device(policy).ravel()[pair, None], rewards[keys % len(rewards), None]
    values = []
    for weights in draw_weight_batches(num_episodes, num_replicates, len(keys)):
        count = counts @ weights.T.contiguous()
        pair_count = sum_rows_by_group(count, pair, policy.size).clamp(min=1)
        fraction = count * probability / pair_count[pair]
        mean_reward = sum_rows_by_group(fraction * reward, pair // num_actions, num_states + 1)
        transition = sum_rows_by_group(fraction, edge_index, len(edges))
        value = torch.zeros_like(mean_reward)
        for _ in range(horizon):
            value = mean_reward.index_add(0, source, transition * value[destination])
        values.append(to_device(initial) @ value[:-1])
    return torch.cat(values).cpu().numpy()


def featurize(
    state: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    projection: np.ndarray,
    phase: np.ndarray,
    target: np.ndarray,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the first four arguments of `bootstrap_linear` for `workloads.build_linear`."""
    features = torch.cos((to_device(state) @ to_device(projection))[:, :, None] + to_device(phase))
    is_second_action = to_device(action, torch.bool)[..., None]
    phi = torch.where(is_second_action, features[:, :-1, 1], features[:, :-1, 0])
    expected = (features * to_device(target)[:, None]).sum(2)
    return phi, expected[:, 1:], to_device(reward), expected[:, 0].mean(0)


def bootstrap_linear(
    phi: Tensor,
    next_phi: Tensor,
    reward: Tensor,
    initial_phi: Tensor,
    horizon: int,
    ridge: float,
    num_replicates: int,
) -> np.ndarray:
    """Refit from each episode's moments. The first three tensors are [episode, step, ...]."""
    num_episodes, _, num_features = phi.shape
    moments = (phi.mT @ torch.cat([phi, next_phi, reward[..., None]], 2)).reshape(num_episodes, -1)
    penalty, values = ridge * torch.eye(num_features, device=DEVICE), []
    for weights in draw_weight_batches(num_episodes, num_replicates, moments.shape[1]):
        total = (weights @ moments).reshape(len(weights), num_features, -1)
        gram, cross_moments = total[..., :num_features], total[..., num_features:]
        solution = torch.linalg.solve(gram + penalty, cross_moments)
        operator, offset = solution[..., :-1].contiguous(), solution[..., -1:].contiguous()
        coefficients = torch.zeros_like(offset)
        for _ in range(horizon):
            coefficients = torch.baddbmm(offset, operator, coefficients)
        values.append(coefficients[..., 0] @ initial_phi)
    return torch.cat(values).cpu().numpy()
