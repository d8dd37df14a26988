"""The learner on a real Redis. Entries get ids in the past, so that no test waits for a window."""

import asyncio
import itertools
import json
import shutil
import time

import polars as pl
import pytest

import bidsight
from bidsight_models.bundle import Bundle
from bidsight_models.errors import ServiceError
from bidsight_models.online import OnlineModel
from bidsight_models.tables import read_table
from bidsight_service.learning import shard as shard_module
from bidsight_service.learning.entries import Decision, Layout, pack_events
from bidsight_service.learning.events import Event
from bidsight_service.learning.joined import JoinedLog
from bidsight_service.learning.learner import Learner
from bidsight_service.learning.link import Link
from bidsight_service.learning.store import Store
from bidsight_service.settings import Settings
from bidsight_training.simulator import Shift
from tests.service.learning.parts import entry_of, events_for, requests_for

PHONES = Shift(feature="device", value="phone", odds=3)


class Rig:
    """One namespace with a stream to write to, and learners that see it up to a chosen second."""

    def __init__(self, url, client, bundle, folder, **settings):
        self.client, self.folder = client, folder
        self.start = int(time.time()) - 10_000
        self.now = 0
        self.settings = Settings(
            bundle=bundle,
            redis=url,
            namespace=folder.name,
            state=folder,
            **{"attribution_window": 10, "learning_memory": "50MB", **settings},
        )
        self.store = Store(self.settings)
        self._sequence = itertools.count()
        self._learners = []

    def add(self, second, fields, shard=0):
        id = f"{int((self.start + second) * 1000)}-{next(self._sequence)}"
        self.client.xadd(self.store.key("events", shard), fields, id)

    def play(self, auctions, first_second=0, seconds=20):
        """Auctions spread over some seconds, each event sent twice, and outcomes 5 s late."""
        layout = Layout(tuple((name, "category") for name in auctions.features.columns), "second")
        prefix = f"{first_second}-"
        events, outcomes = events_for(auctions, prefix)
        timeline = {}

        def put(delay, id, item):
            second = first_second + int(id[len(prefix) :]) * seconds // len(auctions.bid) + delay
            timeline.setdefault((second, self.store.shard_of(id)), []).append(item)

        for request in requests_for(auctions, prefix):
            values = list(request["features"].values())
            put(0.1, request["id"], Decision(request["id"], None, None, None, values))
        for delay, sent in ((0.5, events), (1.6, events), (5.7, outcomes), (6.8, outcomes)):
            for event in sent:
                put(delay, event["id"], Event(**event))
        for (second, shard), items in sorted(timeline.items()):
            decided = isinstance(items[0], Decision)
            packed = entry_of(layout, items) if decided else pack_events(items)
            self.add(second, {packed.field: packed.payload}, shard)

    def learner(self, **changes):
        """A new learner. The last one is as good as dead: its lease is ended."""
        settings = self.settings.model_copy(update=changes)
        for shard in range(settings.shards) if settings.shard is None else [settings.shard]:
            self.client.hdel(self.store.key("state", shard), "expires")
        learner = Learner(settings)
        lease = learner.store.lease

        async def lease_in_the_past(*arguments, **options):
            granted = await lease(*arguments, **options)
            return granted and granted._replace(now=self.start + self.now)

        learner.store.lease = lease_in_the_past
        self._learners.append(learner)
        return learner

    async def run(self, learner, until, **options):
        self.now = until
        while await learner.round() < time.monotonic():
            pass
        await learner.round(**options)

    async def status(self, learner):
        async with Link(self.settings, learner.scorer) as link:
            return await link.status()

    def joined(self):
        return pl.read_parquet(self.folder / "joined/*/*.parquet").sort("id")

    async def close(self):
        for learner in self._learners:
            await learner.store.close()


@pytest.fixture
def rigs(server, bundle_path, tmp_path, namespace):
    made = []

    def make(url=server.url, client=server.client, bundle=bundle_path, **settings):
        made.append(Rig(url, client, bundle, tmp_path / f"{namespace}-{len(made)}", **settings))
        made[-1].start = made[0].start
        return made[-1]

    with asyncio.Runner() as runner:
        make.do = runner.run
        yield make
        for rig in made:
            runner.run(rig.close())


def truth(auctions):
    log = auctions.log()
    return log["won"].sum(), log["outcome"].sum()


def test_a_learner_that_was_up_down_or_often_replaced_ends_alike(rigs, market, monkeypatch):
    monkeypatch.setattr(shard_module, "READ_AT_ONCE", 7)
    auctions = market.draw(10_000, PHONES)
    up, down, replaced = made = [rigs() for _ in range(3)]
    for rig in made:
        rig.play(auctions)
    learners = [up.learner(), down.learner(), None]
    for second in range(1, 41, 6):
        rigs.do(up.run(learners[0], second))
        learners[2] = replaced.learner()
        rigs.do(replaced.run(learners[2], second))
    statuses = []
    for rig, learner in zip(made, learners, strict=True):
        rigs.do(rig.run(learner, 45, last=True))
        statuses.append(rigs.do(rig.status(learner)))
        assert (statuses[-1]["wins"], statuses[-1]["outcomes"]) == truth(auctions)
        assert rig.joined().equals(up.joined())
        for group in ("received", "discarded", "noted", "learned", "joined_log", "pending"):
            assert statuses[-1][group] == statuses[0][group]
    assert up.joined()["id"].n_unique() == len(up.joined()) == 10_000
    corrections = [learner.active[0].model.correction() for learner in learners]
    assert corrections[0]
    assert corrections[0] == corrections[1] == corrections[2]


def test_a_replaced_learner_cannot_commit(rigs, market):
    rig, auctions = rigs(), market.draw(2000)
    rig.play(auctions)
    old = rig.learner()
    rigs.do(rig.run(old, 12))
    rig.now = 25
    rigs.do(old.active[0].advance(old.scorer, 60))
    new = rig.learner()
    rigs.do(rig.run(new, 45))
    with pytest.raises(shard_module.Superseded):
        rigs.do(old.active[0].commit(flush=True))
    rigs.do(rig.run(old, 45))
    assert not old.active
    assert rigs.do(rig.status(new))["wins"] == truth(auctions)[0]


def test_a_redis_that_came_back_empty_costs_no_model_and_repeats_no_win(rigs, market):
    rig, earlier, later = rigs(), market.draw(200), market.draw(2000)
    rig.play(earlier, seconds=1)
    learner = rig.learner()
    rigs.do(rig.run(learner, 20))
    rig.client.delete(rig.store.key("events", 0), rig.store.key("state", 0))
    rig.play(later, first_second=30)
    for second in (70, 71):
        rigs.do(rig.run(learner, second))
    assert rigs.do(rig.status(learner))["wins"] == truth(earlier)[0] + truth(later)[0]


def test_a_commit_whose_answer_was_lost_applies_once(rigs, market):
    rig, auctions = rigs(), market.draw(2000)
    rig.play(auctions)
    learner = rig.learner()
    commit, calls = learner.store.commit, itertools.count()

    async def forgetful(*arguments):
        answer = await commit(*arguments)
        if next(calls) % 3 == 0:
            raise TimeoutError
        return answer

    learner.store.commit = forgetful
    rigs.do(rig.run(learner, 1))
    shard = learner.active[0]
    for second in range(5, 60, 5):
        rigs.do(rig.run(learner, second))
    status = rigs.do(rig.status(learner))
    assert learner.active[0] is shard
    assert (status["wins"], status["pending"]) == (truth(auctions)[0], 0)
    assert len(rig.joined()) == 2000


@pytest.mark.parametrize("written", [False, True])
def test_a_crash_around_writing_a_file_repeats_and_loses_no_row(rigs, market, monkeypatch, written):
    rig = rigs()
    rig.play(market.draw(2000))
    write = JoinedLog.write

    def crash(log, end):
        if written:
            write(log, end)
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(JoinedLog, "write", crash)
        with pytest.raises(MemoryError):
            rigs.do(rig.run(rig.learner(), 20))
    rigs.do(rig.run(rig.learner(), 45, last=True))
    assert rig.joined()["id"].to_list() == sorted(f"0-{i}" for i in range(2000))


def test_a_folder_that_cannot_be_written_does_not_stop_learning(rigs, market):
    rig, auctions = rigs(), market.draw(500)
    rig.play(auctions)
    learner = rig.learner()
    rigs.do(rig.run(learner, 1))
    shutil.rmtree(rig.folder / "joined")
    (rig.folder / "joined").touch()
    rigs.do(rig.run(learner, 45))
    status = rigs.do(rig.status(learner))
    assert (status["wins"], status["joined_log"]["not_logged"]) == (truth(auctions)[0], 500)


def test_the_joined_log_trains_a_model_as_it_is(rigs, market, tmp_path):
    rig = rigs()
    rig.play(market.draw(15_000))
    learner = rig.learner()
    rigs.do(rig.run(learner, 45, last=True))
    bidsight.train(rig.folder / "joined", tmp_path / "retrained")
    retrained = Bundle.read(tmp_path / "retrained")
    assert retrained.manifest.win_rate == pytest.approx(rig.joined()["won"].mean(), abs=0.01)
    kinds = [{f.name: f.kind for f in b.features} for b in (retrained, learner.scorer.bundle)]
    assert kinds[0] == kinds[1]


def test_a_win_after_its_bid_expired_is_read_once_from_the_joined_log(rigs):
    rig = rigs()
    decisions = [Decision(id, 1.0, None, None, ["phone"]) for id in "ab"]
    for second, packed in (
        (0.1, entry_of(Layout((("device", "category"),), "second"), decisions)),
        (0.5, pack_events([Event(id=id, type="bid") for id in "ab"])),
        (40, pack_events([Event(id="a", type="win", price=0.5)])),
    ):
        rig.add(second, {packed.field: packed.payload})
    learner = rig.learner()
    rigs.do(rig.run(learner, 30))
    rigs.do(rig.run(learner, 60, last=True))
    assert len(rig.joined()) == 3
    read = read_table(rig.folder / "joined").frame
    assert read.select("id", "won").sort("id").rows() == [("a", True), ("b", False)]


@pytest.mark.parametrize(("before", "after"), [(10, 30), (30, 10)])
def test_changing_the_window_neither_repeats_nor_loses_a_win(rigs, market, before, after):
    rig, auctions = rigs(), market.draw(2000)
    rig.play(auctions)
    rigs.do(rig.run(rig.learner(attribution_window=before), 15))
    for second in (24, 70):
        learner = rig.learner(attribution_window=after)
        rigs.do(rig.run(learner, second))
    status = rigs.do(rig.status(learner))
    assert (status["wins"], status["outcomes"]) == truth(auctions)


def test_a_new_model_starts_afresh_and_takes_the_open_wins(
    rigs, market, bundle_path, other_bundle_path, tmp_path
):
    live = tmp_path / "live"
    Bundle.read(bundle_path).write(live)
    rig, auctions = rigs(bundle=live), market.draw(20_000, PHONES)
    rig.play(auctions)
    learner = rig.learner()
    rigs.do(rig.run(learner, 22))
    first = rigs.do(rig.status(learner))
    assert first["corrections"]

    Bundle.read(other_bundle_path).write(live)
    rigs.do(rig.run(learner, 22))
    fresh = rigs.do(rig.status(learner))
    assert (fresh["wins"], fresh["corrections"], fresh["pending"]) == (0, [], first["pending"])
    rigs.do(rig.run(learner, 45))
    assert first["wins"] + rigs.do(rig.status(learner))["wins"] == truth(auctions)[0]

    Bundle.read(bundle_path).write(live)
    rigs.do(rig.run(learner, 45))
    assert rigs.do(rig.status(learner))["corrections"] == first["corrections"]


def test_a_bundle_that_does_not_run_leaves_the_learner_on_its_model(rigs, bundle_path, tmp_path):
    good, live = Bundle.read(bundle_path), tmp_path / "live"
    good.write(live)
    learner = rigs(bundle=live).learner()
    Bundle.seal(good.manifest, good.features, b"no graph").write(live)
    rigs.do(learner.round())
    assert learner.scorer.version == good.manifest.version


def test_nothing_is_kept_past_the_horizon_and_old_duplicates_teach_nothing(rigs, market):
    rig, auctions = rigs(), market.draw(1000)
    rig.play(auctions)
    for id in range(1000):
        rig.add(700, {"id": f"0-{id}", "type": "win"})
    rigs.do(rig.run(rig.learner(), 690))
    assert rig.client.xlen(rig.store.key("events", 0)) == 1000
    learner = rig.learner()
    for second in (720, 1400):
        rigs.do(rig.run(learner, second))
    status = rigs.do(rig.status(learner))
    assert (status["wins"], status["discarded"]["unknown_id"]) == (truth(auctions)[0], 1000)
    assert (rig.client.xlen(rig.store.key("events", 0)), status["memory_used"]) == (0, 0)


def test_malformed_entries_become_dead_letters(rigs):
    rig = rigs()
    packed = entry_of(Layout((), None), [Decision("007", 2.0, None, None, [])])
    bad = {
        "type: expected one of bid, win": {"id": "a", "type": "click"},
        "price": {"id": "a", "type": "win", "price": "nan"},
        "unknown field": {"id": "a", "type": "win", "prize": "1"},
        "damaged": {packed.field: packed.payload[:20] + packed.payload[21:]},
        "utf-8": {"id": b"\xff", "type": "win"},
        "newer release": {"events.2": "x"},
    }
    rig.add(0, {packed.field: packed.payload})
    for fields in bad.values():
        rig.add(1, fields)
    rig.add(2, {"id": "007", "type": "win", "price": "1.5", "bid": "", "timestamp": rig.start + 2})
    rig.add(3, {"id": "007", "type": "outcome", "timestamp": "2020-01-01T00:00:00Z"})
    learner = rig.learner()
    rigs.do(rig.run(learner, 20))
    status = rigs.do(rig.status(learner))
    assert (status["wins"], status["outcomes"], status["discarded"]["malformed"]) == (1, 1, 6)
    assert rig.joined().select("id", "bid", "price").rows() == [("007", 2.0, 1.5)]
    letters = rig.client.xrange(rig.store.key("dead", 0))
    for word, (_, letter) in zip(bad, letters, strict=True):
        assert word in letter[b"reason"].decode()


def test_state_from_a_newer_release_is_refused(rigs):
    rig = rigs()
    rig.client.hset(rig.store.key("state", 0), "progress", '{"format_version": 2, "clock": []}')
    with pytest.raises(ServiceError, match="newer release"):
        rigs.do(rig.learner().round())


def test_two_sharded_learners_match_one(rigs, market):
    auctions = market.draw(40_000, Shift(feature="device", value="phone", odds=3, price=1.3))
    probe = market.draw(500).features.filter(device="phone")
    scores = []
    for shards in (1, 2):
        rig = rigs(shards=shards)
        rig.play(auctions, seconds=10)
        learners = [rig.learner(shard=shard) for shard in range(shards)]
        for learner in [*learners, learners[0]]:
            rigs.do(rig.run(learner, 30))
        status = rigs.do(rig.status(learners[0]))
        assert (status["wins"], status["outcomes"]) == truth(auctions)
        models = [learner.active[shard].model for shard, learner in enumerate(learners)]
        assert learners[0].scorer.correction == OnlineModel.merged(models).correction()
        scores.append(learners[0].scorer.score(probe).mean())
    plain = bidsight.Scorer(rig.settings.bundle).score(probe).mean()
    # Some 200 outcomes leave the utility itself uncertain by a tenth.
    for field, tolerance in (("utility", 0.15), ("price_mean", 0.02)):
        assert scores[0][field].item() > 1.2 * plain[field].item()
        assert scores[1][field].item() == pytest.approx(scores[0][field].item(), rel=tolerance)


def test_absurd_amounts_and_features_leave_the_learner_finite(rigs):
    rig, amounts = rigs(), (None, 0.0, 1e-300, 1.0, 1e12)
    layout = Layout((("viewability", "number"), ("device", "category")), None)
    cases = list(enumerate(itertools.product(amounts, amounts, amounts, ("win", "loss"))))
    decisions = [Decision(i, None, case[0], None, [1e308, 2**200]) for i, case in cases]
    events = [Event(i, type, bid, price) for i, (_, bid, price, type) in cases]
    events += [Event(i, "outcome") for i in range(0, len(cases), 10)]
    for packed in (entry_of(layout, decisions), pack_events(events)):
        rig.add(0, {packed.field: packed.payload})
    learner = rig.learner()
    rigs.do(rig.run(learner, 20))
    assert rigs.do(rig.status(learner))["wins"] == len(cases) // 2
    json.dumps(
        [learner.active[0].model.status(), learner.scorer.score([{"features": {}}])],
        allow_nan=False,
    )
