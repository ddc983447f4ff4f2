from helpers import run_settings


def test_every_seed_step_and_rank_has_dropout_masks_of_its_own():
    runs = [run_settings(seed=seed) for seed in range(5)]
    seeds = [
        cfg.dropout_seed(step, rank) for cfg in runs for step in range(500) for rank in range(8)
    ]
    assert len(set(seeds)) == len(seeds) and 0 <= min(seeds) <= max(seeds) < 2**32
