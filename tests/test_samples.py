import numpy as np
import pytest

from kuberl import samples
from kuberl.episodes import Episode, GroupId
from kuberl.runs import episode_files, journal
from kuberl.runs.folder import RunFolder
from kuberl.samples import Sample, SampleBuilder
from kuberl.trainer.packing import PACKING_COLUMNS, TrainedEpisode, divide
from kuberl.v1.coordinator_pb2 import StepSettings

EXPERTS = np.arange(12, dtype=np.int16).reshape(2, 3, 2)


def sample(media=(), **more):
    tokens = SampleBuilder()
    tokens.add_given([1, 2, 3])
    tokens.add_sampled([4, 5], [-0.5, -0.25], 7, **more)
    built = tokens.build()
    return Sample(built.token_ids, built.columns, media)


def plain(each):
    arrays = {"token_ids": each.token_ids, **each.columns}
    return {name: (array.dtype, array.tolist()) for name, array in arrays.items()}, each.media


def test_given_tokens_have_zeros_in_a_column_that_came_with_the_sampled_ones():
    built = sample(experts=EXPERTS)
    assert built.columns["experts"].shape == (5, 3, 2) and not built.columns["experts"][:3].any()
    assert built.trained("experts").tolist() == EXPERTS.tolist()


def test_a_column_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="2 tokens came with 3 entries of hint"):
        sample(hint=np.zeros(3))


@pytest.mark.parametrize("name", ["token_ids", "media", *episode_files._EPISODE_SCHEMA.names, *PACKING_COLUMNS])
def test_a_column_may_not_take_a_name_that_the_journal_or_packing_uses(name):
    with pytest.raises(ValueError, match=f"may not be called {name}"):
        sample().with_columns(**{name: sample().loss_mask})


def test_any_columns_and_media_survive_the_journal_and_the_wire(tmp_path):
    made = [sample(("ab", "cd"), experts=EXPERTS), sample(), sample(hint=np.array([0.5, 2], np.float32))]
    episodes = [Episode(GroupId("t", 0, 0), number, [each], [], "stop", 1.0) for number, each in enumerate(made)]
    journal.write(run := RunFolder(tmp_path), journal.Batch(1, episodes, {}))
    read = [each for episode in journal.read(run, 1).episodes for each in episode.sequences]
    assert [plain(samples.from_proto(samples.to_proto(each))) for each in read] == list(map(plain, made))


def test_every_micro_batch_has_every_column_even_on_a_rank_with_nothing_to_do():
    episodes = [TrainedEpisode("a", [sample(experts=EXPERTS)], 1.0), TrainedEpisode("b", [sample()], 1.0)]
    shares = divide(episodes, 3, 100, StepSettings(mini_batches=1, loss_aggregation="token-mean"))
    found = {tuple(batch.episodes): batch.columns["experts"] for share in shares for batch in share.updates[0]}
    assert found["a",].tolist() == EXPERTS.tolist()
    assert found["b",].shape == (2, 3, 2) and not found["b",].any()
    assert found[()].shape == (0, 3, 2)
