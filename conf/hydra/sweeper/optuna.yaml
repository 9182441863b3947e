_target_: fl_app.studies.sweep.optuna_sweeper.OptunaSweeper
n_trials: 20
n_jobs: 1 # trials that are launched together
direction: minimize # follows `select`
storage: null
study_name: null
params: null
sampler:
  _target_: optuna.samplers.TPESampler
  seed: 0
