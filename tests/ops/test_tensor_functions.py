import pytest
import torch

from dgod_d2.ops import decode_boxes, encode_boxes, masked_mean, reverse_gradient, sample_candidates, valid_area
from support.tiny import make_random_boxes


@pytest.mark.parametrize("seed", range(20))
def test_sampled_positive_and_negative_counts_equal_detectron2(seed):
    torch.manual_seed(seed)
    candidate_count, count = torch.randint(1, 60, (2,)).tolist()
    labels = torch.multinomial(torch.rand(4, 3) ** 3, candidate_count, replacement=True) - 1
    sampled_indices, valid_mask = sample_candidates(labels == 1, labels == 0, count, 0.25)
    for row, indices, is_valid in zip(labels, sampled_indices, valid_mask, strict=True):
        positive_count = min(int(count * 0.25), int((row == 1).sum()))
        negative_count = min(count - positive_count, int((row == 0).sum()))
        assert row[indices[is_valid]].tolist() == [1] * positive_count + [0] * negative_count
        assert len(set(indices[is_valid].tolist())) == positive_count + negative_count


def test_sample_is_uniform():
    positive = (torch.arange(12) < 4).expand(6000, -1)
    sampled_indices, _ = sample_candidates(positive, ~positive, 4, 0.5)
    expected = torch.tensor([0.5] * 4 + [0.25] * 8)
    torch.testing.assert_close(sampled_indices.flatten().bincount() / 6000, expected, atol=0.03, rtol=0)


def test_decoding_inverts_encoding():
    boxes, references, weights = make_random_boxes(50, 99, 99), make_random_boxes(50, 99, 99), (10, 10, 5, 5)
    deltas = encode_boxes(boxes, references, weights)
    torch.testing.assert_close(decode_boxes(deltas, references, weights), boxes, atol=1e-4, rtol=0)


def test_gradient_reversal_negates_and_scales_only_the_gradient():
    features = torch.randn(5, requires_grad=True)
    reversed_features = reverse_gradient(features, 0.1)
    (3 * reversed_features).sum().backward()
    assert torch.equal(reversed_features, features)
    torch.testing.assert_close(features.grad, torch.full((5,), -0.3))


def test_masked_mean_excludes_padding():
    feature_map = torch.full((2, 1, 4, 4), torch.nan)
    feature_map[0, :, :3, :2] = 2
    valid = valid_area(torch.tensor([[17, 16], [0, 0]]), feature_map, stride=8)
    assert masked_mean(feature_map, valid, (1, 2, 3)).tolist() == [2, 0]
