"""A block's hash covers all that its KV depends on, and nothing else."""

import pytest

from cleave.kv.hashes import HashChain, block_hashes
from cleave.v1.job_pb2 import Job, Media

TOKENS = list(range(70))


def agreement(first, second):
    return [a == b for a, b in zip(block_hashes(first, 16), block_hashes(second, 16), strict=True)]


@pytest.mark.parametrize(("length", "blocks"), [(1, 0), (15, 0), (16, 1), (17, 1), (64, 4)])
def test_only_whole_blocks_are_hashed(length, blocks):
    assert len(block_hashes(Job(token_ids=TOKENS[:length]), 16)) == blocks


def test_a_changed_token_changes_its_block_and_all_after_it():
    other = Job(token_ids=[*TOKENS[:20], 99, *TOKENS[21:]], request_id="other", priority=3)
    assert agreement(Job(token_ids=TOKENS), other) == [True, False, False, False]


def test_salts_share_no_block():
    assert not any(agreement(Job(token_ids=TOKENS, cache_salt="a"), Job(token_ids=TOKENS, cache_salt="b")))
    assert not any(agreement(Job(token_ids=TOKENS), Job(token_ids=TOKENS, cache_salt="b")))


def test_an_image_counts_from_its_first_block_on():
    cat, dog = (Job(token_ids=TOKENS, media=[Media(digest=name, rows=range(35, 50))]) for name in (b"cat", b"dog"))
    assert agreement(cat, dog) == agreement(cat, Job(token_ids=TOKENS)) == [True, True, False, False]


def test_generated_tokens_hash_as_they_would_in_a_prompt():
    chain = HashChain(Job(token_ids=TOKENS[:5]), 16)
    for length in range(5, 71):
        chain.extend(TOKENS[:length])
    assert chain.hashes == block_hashes(Job(token_ids=TOKENS), 16)
