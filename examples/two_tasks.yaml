seed_everything: 0
model:
  class_path: two_tasks.SharedTrunk
  init_args:
    features: {wine: 13, cancer: 30}
    classes: {wine: 3, cancer: 2}
data:
  class_path: MultiDataModule
  init_args:
    mixing: round_robin
    datamodules:
      wine: {class_path: two_tasks.Table, init_args: {name: wine}}
      cancer: {class_path: two_tasks.Table, init_args: {name: cancer}}
optimizer:
  class_path: AdamW
  init_args: {lr: 3e-3}
engine:
  max_epochs: 30
  run_dir: runs/two_tasks
  callbacks:
    - class_path: EarlyStopping
      init_args: {monitor: val_loss, patience: 4}
    - class_path: PredictionWriter
      init_args: {path: "runs/two_tasks/predictions-{dataset}.csv"}
