"""From a plant's log to a deployed controller: training, limits, export, selection and report."""

import json

import numpy as np
import pytest
import torch
from fixtures import (
    GAIN,
    PLANT_SETTINGS,
    assert_same_run,
    make_plant_config,
    read_weights,
    simulate_plant,
)
from lightning.pytorch import Callback, Trainer

import ebpo
from ebpo import keys
from ebpo.algorithms.registry import BUILT_IN
from ebpo.cli import main
from ebpo.models.dynamics import DynamicsModule
from ebpo.models.rollout import rollout_trajectories
from ebpo.transforms.process import ConstraintPenalty, make_start_buffer

pytestmark = pytest.mark.xdist_group("process_control")  # so that the runs are trained once

LOG = simulate_plant()
SHORT_LOG = LOG[:600]
LIMITS = {"data.action_bounds.valve": [45.1, 56.3], "data.rate_limits.valve": 0.7}
QUIET = {"wandb.mode": "disabled", "train.progress": False, "train.reuse": False}
BUDGET = {"train.updates": 500, "dynamics.updates": 100, "energy.updates": 50}


def compute_mean_error(controller):
    log = simulate_plant(controller, 600, seed=1)
    return (log["level"] - log["goal"]).abs().mean()


def make_step_function(run):
    controller = run.make_controller()
    controller.reset(action=[50])
    return controller.step


def open_session(path):
    import onnxruntime  # after ebpo has turned off its telemetry

    return onnxruntime.InferenceSession(path)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plant")
    LOG.to_csv(directory / "log.csv", index=False)
    settings = PLANT_SETTINGS | QUIET | BUDGET | {"data.source": str(directory / "log.csv")}
    return lambda name, overrides: ebpo.train(settings | overrides | {"run_dir": directory / name})


@pytest.fixture(scope="module")
def run(train):
    return train("default", {})


@pytest.fixture(scope="module")
def limited_run(train):
    return train("limited", LIMITS | {"data.constraints": ["level < 104"], "train.updates": 750})


def test_default_halves_the_logging_controllers_error(run):
    assert compute_mean_error(make_step_function(run)) < compute_mean_error(None) / 2


def test_constraint_overrides_the_setpoint(run, limited_run):
    free, limited = (simulate_plant(make_step_function(r), 600) for r in (run, limited_run))
    assert (free["level"] > 104).mean() > 0.1
    assert (limited["level"] > 104).mean() < 0.01


def test_model_ignores_setpoints_replays_them_and_computes_the_reward(run):
    model, spec = run.models["dynamics"], run.spec
    transitions = ebpo.OfflineDataModule(LOG, PLANT_SETTINGS, spec).transitions
    observation, action = transitions[keys.OBSERVATION][:9], transitions[keys.ACTION][:9]
    changed = observation.clone()
    changed[:, 1 :: spec.frame_size] += 3
    means = [model.predict_all_members(item, action).mean for item in (observation, changed)]
    assert torch.equal(*means)

    starts = make_start_buffer(transitions, spec, 40)[torch.full((model.members,), 50)][:, None]
    steps = rollout_trajectories(
        model,
        lambda observation: observation[..., 3:4] * 0 + 0.5,
        starts[keys.OBSERVATION],
        40,
        stochastic=False,
        exogenous=starts[keys.EXOGENOUS],
    )
    frames = spec.unscale_observations(steps[keys.NEXT_OBSERVATION][0, 0].numpy())
    level, goal, load, valve = frames[:, :4].T
    np.testing.assert_allclose([goal, load], LOG[["goal", "load"]][51:91].T, atol=1e-4)
    assert level[-1] == pytest.approx(GAIN * valve[-1] + load[-5:].mean(), abs=0.7)
    rewards = steps[keys.REWARD][0, 0, :, 0].numpy() * spec.reward_scale + spec.reward_shift
    np.testing.assert_allclose(rewards, -abs(level - goal), atol=1e-3)


def test_policy_with_one_frame_names_the_controller(run):
    with pytest.raises(ebpo.UserError, match=r"make_controller\(\)"):
        run.policy([100, 100, 0])


def test_controller_accepts_names_and_batches_and_survives_invalid_input(run):
    rows, single, batch = LOG[100:110], run.make_controller(), run.make_controller()
    for row in rows.to_dict("records"):
        with pytest.raises(ebpo.UserError, match="finite"):
            single.step([np.nan, 0, 0])
        values = [row["level"], row["goal"], row["load"]]
        np.testing.assert_allclose(single.step(row), batch.step([[90, 90, 0], values])[1], 1e-5)
    with pytest.raises(ebpo.UserError, match=r"call reset\(\)"):
        batch.step(values)


@pytest.mark.parametrize("initial_action", [None, 46.0])
def test_exported_controller_matches_and_respects_limits(limited_run, tmp_path, initial_action):
    ebpo.export(limited_run, tmp_path / "a.onnx", energy=True)
    session, controller = open_session(tmp_path / "a.onnx"), limited_run.make_controller()
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["sample_period"], metadata["observation_names"]) == (
        10,
        ["level", "goal", "load"],
    )
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    if initial_action:
        controller.reset(action=initial_action)
        state[0, 1:3] = 1, initial_action
    exported, expected = [], []
    for row in [[100, 100, 0], [np.nan, 0, 0], *[[60, 160, 0]] * 25, *[[160, 60, 0]] * 25]:
        inputs = {"observation": np.array([row], np.float32), "state": state}
        action, state, familiar = session.run(["action", "next_state", "familiar"], inputs)
        assert row[0] == 100 or not familiar[0]
        if np.isfinite(row[0]):
            exported.append(float(action[0, 0]))
            expected.append(controller.step(row)[0])
    np.testing.assert_allclose(exported, expected, atol=2e-3)
    for actions in (exported, expected):
        assert min(actions) >= 45.1 and max(actions) <= 56.3
        assert 0.69 < abs(np.diff([initial_action or actions[0], *actions])).max() <= 0.7


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_algorithm_trains_on_a_plant_within_its_limits(name, tmp_path):
    settings = {
        "data.constraints": ["level < 110"],
        "data.columns.observations": ["level", "level - goal"],
    }
    log = SHORT_LOG.assign(pump=np.random.default_rng(0).integers(2, size=len(SHORT_LOG)) * 3)
    config = make_plant_config(tmp_path, name, train__updates=2) | LIMITS | settings
    config |= {"data.columns.actions": ["valve", "pump"], "data.history": 2}
    controller = ebpo.train(config, data=log).make_controller()
    controller.reset(action=[46, 0])
    valve, pump = np.transpose([controller.step(row) for row in log[:20].to_dict("records")])
    assert abs(np.diff([46, *valve])).max() <= 0.7 and valve.min() >= 45.1
    assert set(pump) <= {0, 3}


def test_on_off_actuator_learns_to_track(tmp_path):
    rng = np.random.default_rng(0)
    log = simulate_plant(lambda row: [40 + 20 * (row[0] + 15 * rng.normal() < row[1])], dead_time=1)
    run = ebpo.train(PLANT_SETTINGS | QUIET | BUDGET | {"run_dir": tmp_path}, data=log)
    result = simulate_plant(make_step_function(run), 600, dead_time=1, seed=1)
    assert set(result["valve"]) == {40, 60}
    errors = [(table["level"] - table["goal"]).abs().mean() for table in (result, log)]
    assert errors[0] < 0.6 * errors[1]


def test_changing_the_reward_formula_reuses_the_dynamics(tmp_path, monkeypatch):
    config = make_plant_config(tmp_path / "a", train__updates=25, train__reuse=True)
    first = ebpo.train(config, data=SHORT_LOG)
    monkeypatch.setattr(DynamicsModule, "update", None)
    reward = "-(level - goal)**2 - abs(valve - prev(valve))"
    second = ebpo.train(
        config, {"run_dir": tmp_path / "b", "data.columns.reward": reward}, SHORT_LOG
    )
    assert first.spec.reward_scale != second.spec.reward_scale
    torch.testing.assert_close(*(read_weights(run.path, "dynamics") for run in (first, second)))


def test_resumed_run_equals_an_uninterrupted_one(tmp_path):
    class Crash(Callback):
        def on_train_batch_start(self, trainer, module, *args):
            if module.stage_name == "agent" and module.completed_updates == 50:
                raise RuntimeError("crash")

    config = PLANT_SETTINGS | QUIET | LIMITS | {"train.updates": 100, "train.checkpoint_every": 25}
    ebpo.train(config, {"run_dir": tmp_path / "a"}, SHORT_LOG)
    with pytest.raises(RuntimeError, match="crash"):
        ebpo.train(config, {"run_dir": tmp_path / "b"}, SHORT_LOG, callbacks=[Crash()])
    ebpo.train(config, {"run_dir": tmp_path / "b"}, SHORT_LOG)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    with pytest.raises(ebpo.UserError, match=r"data\.rate_limits"):
        ebpo.train(config, {"run_dir": tmp_path / "b", "data.rate_limits.valve": 2}, SHORT_LOG)


def test_modules_train_under_a_users_trainer(tmp_path):
    datamodule, modules = ebpo.OfflineDataModule(SHORT_LOG, PLANT_SETTINGS), []
    for module_class in (ebpo.DynamicsModule, ebpo.EnergyModule, ebpo.EBPOModule):
        modules.append(module_class(datamodule.spec, *modules))
        trainer = Trainer(accelerator="cpu", max_steps=25, default_root_dir=tmp_path, logger=False)
        trainer.fit(modules[-1], datamodule=datamodule)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = ebpo.EBPOModule.load_from_checkpoint(tmp_path / "a.ckpt")
    observation = datamodule.transitions[keys.OBSERVATION]
    assert torch.equal(loaded.act(observation), modules[-1].act(observation))


def test_select_endorses_only_policies_that_are_better_and_safe(run, limited_run, train):
    bad = train(
        "bad", {"data.history": 1, "data.action_bounds.valve": [40, 44], "train.updates": 25}
    )
    selection = ebpo.select([run, bad], updates=150, horizon=100)
    assert selection.beats_logged
    assert selection.candidates[1].against_logged != "better"
    best = selection.candidates[0]
    log = simulate_plant(make_step_function(run))  # the same set points as LOG
    assert best.low < -100 * (log["level"] - log["goal"]).abs().mean() < best.high

    selection = ebpo.select([run, limited_run], updates=150, horizon=100)
    rates = {item.run: item.violation_rate for item in selection.candidates}
    assert selection.logged_violation_rate == pytest.approx((LOG["level"][1:2901] > 104).mean())
    assert rates[str(limited_run.path)] < 0.05 < 0.2 < rates[str(run.path)]


def test_report_shows_the_plant(run, tmp_path):
    from ebpo.report.plant import simulate_step_responses

    assert main(["report", str(run.path), "--html", str(tmp_path / "a.html")]) == 0
    assert "Step responses of the model" in (tmp_path / "a.html").read_text()
    dataset = ebpo.load_dataset(LOG, PLANT_SETTINGS | {"data.history": run.spec.frames})
    response = simulate_step_responses(run, dataset)["value"].to_numpy()
    assert (response[2], response[-1]) == pytest.approx((0, GAIN), abs=0.1)


def test_constraint_never_makes_failing_attractive():
    log = SHORT_LOG.assign(trip=SHORT_LOG.index % 200 == 199)
    settings = {"data.columns.terminal": "trip", "data.constraints": ["level < 101"]}
    datamodule = ebpo.OfflineDataModule(log, PLANT_SETTINGS | settings | {"data.ending": "failure"})
    before = datamodule.transitions[~datamodule.transitions[keys.TERMINATED][:, 0]]
    after = ConstraintPenalty(datamodule.spec)(before)
    change, level = (
        (after[keys.REWARD] - before[keys.REWARD])[:, 0],
        before[keys.NEXT_OBSERVATION][:, 0],
    )
    assert after[keys.REWARD].min() >= 0
    assert change[level.argmin()] > change[level.argmax()] + 5


def test_untrained_model_predicts_the_datasets_termination_rate():
    log = SHORT_LOG.assign(trip=SHORT_LOG.index % 100 == 99)
    settings = PLANT_SETTINGS | {"data.columns.terminal": "trip", "data.ending": "failure"}
    datamodule = ebpo.OfflineDataModule(log, settings)
    module, transitions = DynamicsModule(datamodule.spec), datamodule.transitions
    module.prepare_training(datamodule, 1)
    pairs = transitions[keys.OBSERVATION], transitions[keys.ACTION]
    logit = module.ensemble.predict_all_members(*pairs).termination_logit
    assert logit.sigmoid().mean().item() == pytest.approx(0.01, rel=0.3)
