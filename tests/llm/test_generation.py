import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from tilery import TileryError, llm
from tilery.llm.sampling import Sampler

IDS = np.random.default_rng(1).integers(3, 301, 400).tolist()


def generate_greedy(model, ids, count=8):
    return list(model.generate(ids, count, ignore_end=True))


@pytest.fixture
def recorder(checkpoint, model):
    """Return a new model whose `calls` records the token count and the logits of each step."""
    instance = llm.load(checkpoint.directory)
    step, instance.calls = instance.step, []

    def record_step(*args):
        instance.calls.append((args[1].size, step(*args)))
        return instance.calls[-1][1]

    instance.step, record_step.inputs = record_step, step.inputs
    return instance


def test_kv_cache_grows_up_to_the_context_limit(checkpoint, model):
    tokens = model.generate(IDS[:5], ignore_end=True)
    text = IDS[:5] + list(itertools.islice(tokens, 396))
    expected = checkpoint.compute_logits(text[:-1])[4:]
    assert (expected.max(1) - expected[range(396), text[5:]]).max() < 1e-4
    with pytest.raises(TileryError, match=r"length \(401\) exceeds context_limit \(400\)"):
        next(tokens)
    with pytest.raises(TileryError, match="exceeds context_limit"):
        model.generate(text)


def test_prefix_caching_is_bitwise_exact(recorder):
    def get_last_logits(ids):
        recorder.calls.clear()
        generate_greedy(recorder, ids, 3)
        return [logits.tobytes() for _, logits in recorder.calls[-3:]]

    response = generate_greedy(recorder, IDS[:200], 70)
    second = IDS[:200] + response + IDS[:30]
    warm = get_last_logits(second)
    assert [count for count, _ in recorder.calls] == [128, 44, 1, 1]
    for earlier in (IDS[::-1][:390], IDS[:127], second[:256], second + IDS[:90], second):
        get_last_logits(earlier)
        assert get_last_logits(second) == warm
    assert [count for count, _ in recorder.calls] == [44, 1, 1]


def test_session_prefills_only_new_tokens(recorder, checkpoint):
    session = recorder.session()

    def run_session(ids):
        recorder.calls.clear()
        response = generate_greedy(session, ids, 5)
        logits = np.concatenate([logits[0] for _, logits in recorder.calls])
        np.testing.assert_allclose(
            logits, checkpoint.compute_logits(ids + response[:-1])[-5:], atol=1e-4
        )
        return response, [count for count, _ in recorder.calls[:-4]]

    response, _ = run_session(IDS[:50])
    generate_greedy(recorder, IDS[::-1][:200])
    assert run_session(IDS[:50] + response + IDS[:150])[1] == [128, 23]
    assert run_session(IDS[:20] + IDS[:7])[1] == [7]
    assert run_session(IDS[:20])[1] == [1]
    abandoned = list(itertools.islice(session.generate(IDS[:30], ignore_end=True), 3))
    assert run_session(IDS[:30] + abandoned + IDS[:4])[1] == [5]


def test_interleaved_and_abandoned_generations_are_independent(model):
    prompts = IDS[:140], IDS[:130] + IDS[:9], IDS[5:9]
    expected = [generate_greedy(model, ids) for ids in prompts]
    next(model.generate(IDS[:300]))
    interleaved = zip(*(model.generate(ids, 8, ignore_end=True) for ids in prompts))
    assert np.transpose(list(interleaved)).tolist() == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda ids: generate_greedy(model, ids), prompts * 3)) == expected * 3


def test_batch_matches_separate_generations(recorder):
    prompts = IDS[:3], IDS[10:150], IDS[200:240], IDS[7:8]
    stop = [generate_greedy(recorder, prompts[1])[2]]
    expected = [list(recorder.generate(ids, 9, stop=stop)) for ids in prompts]
    assert len(expected[1]) <= 3 and expected[1][-1] == stop[0]
    recorder.calls.clear()
    pairs = list(recorder.generate_batch(prompts, 9, stop=stop))
    assert [[token for n, token in pairs if n == index] for index in range(4)] == expected
    assert len(recorder.calls) == 5 + 8 and recorder.calls[-1][0] < recorder.calls[5][0] == 4


def test_eos_token_is_yielded(recorder):
    tokens = generate_greedy(recorder, IDS[:9])
    assert recorder.eos_token_ids == {2}
    recorder.eos_token_ids = {tokens[3]}
    assert list(recorder.generate(IDS[:9])) == tokens[: tokens.index(tokens[3]) + 1]
    assert list(recorder.generate(IDS[:9], 0)) == []


def test_each_prompt_has_its_own_random_stream(model):
    options = {"temperature": 2, "seed": np.int64(3), "ignore_end": True}
    pairs = list(model.generate_batch([IDS[:4]] * 2, 20, **options))
    first, second = ([token for i, token in pairs if i == index] for index in range(2))
    assert first != second


def test_seeded_sampling_is_repeatable(model):
    def sample_tokens(seed, **options):
        ids = torch.tensor(IDS[:4])
        return list(model.generate(ids, 20, temperature=2, seed=seed, ignore_end=True, **options))

    assert sample_tokens(1) == sample_tokens(1) != sample_tokens(2)
    assert (
        sample_tokens(1, top_k=1)
        == sample_tokens(2, top_p=1e-9)
        == generate_greedy(model, IDS[:4], 20)
    )


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(None, 1), (5, 1), (None, 0.7), (12, 0.9), (99, 0.99)]
)
def test_sampling_distribution_matches_transformers(top_k, top_p):
    logits = np.random.default_rng(2).normal(0, 2, 40).astype("float32")
    scores = transformers.TopKLogitsWarper(top_k or 40)(None, torch.tensor(logits[None]) / 0.8)
    expected = transformers.TopPLogitsWarper(float(top_p))(None, scores).softmax(1)[0].numpy()

    class UniformGrid:
        random = iter((np.arange(2000) + 0.5) / 2000).__next__

    tokens = [Sampler(0.8, top_k, top_p).sample_token(logits, UniformGrid) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(tokens, minlength=40) / 2000, expected, atol=1 / 2000)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "empty"),
        ([1, 301], {}, "contains 301"),
        ([-1], {}, "contains -1"),
        ("text", {}, "token ids"),
        ([1.5], {}, "token ids"),
        ([[1, 2]], {}, "flat"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"seed": 0.5}, "seed"),
        ([1], {"stop": "\n"}, "stop"),
    ],
)
def test_invalid_arguments_raise_before_iteration(model, ids, options, message):
    with pytest.raises(TileryError, match=message):
        model.generate(ids, **options)


def test_a_warm_start_imports_no_compiler(checkpoint, model, run_python):
    code = """
        import sys
        from tilery import llm
        print(list(llm.load(sys.argv[1]).generate([5, 6], 3, ignore_end=True)))
        assert not {"torch", "ml_dtypes", "numpy.random", "tilery.graph"} & set(sys.modules)"""
    assert run_python(code, checkpoint.directory) == str(generate_greedy(model, [5, 6], 3))
