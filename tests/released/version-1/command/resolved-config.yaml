# Written by structlit 0.1.0, with every default filled in and no credentials.
seed_everything: 7
model:
  class_path: tests.cli.project.Net
  init_args:
    width: 8
    fault: ''
    token: null
data:
  class_path: tests.cli.project.Points
  init_args:
    batch_size: 8
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.05
    betas:
    - 0.8
    - 0.99
    eps: 1.0e-08
    weight_decay: 0.01
    amsgrad: false
    maximize: false
    foreach: null
    capturable: false
    differentiable: false
    fused: null
lr_scheduler:
  class_path: torch.optim.lr_scheduler.StepLR
  init_args:
    step_size: 1
    gamma: 0.9
    last_epoch: -1
engine:
  gpus: 0
  max_epochs: 1
  run_dir: /samples/command
  fuse_optimizer: false
  enable_progress_bar: false
  log_every_n_steps: 1
  processes: null
  num_nodes: null
  precision: 32-true
  sync_batchnorm: false
  deterministic: false
  compile: false
  max_steps: -1
  max_time: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  on_non_finite: raise
  check_val_every_n_epoch: 1
  val_check_interval: null
  num_sanity_val_steps: 2
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  fast_dev_run: false
  enable_checkpointing: true
  seed: null
  timeout: 600.0
  max_restarts: 0
  resume_with: stored
  strategy: auto
  callbacks: null
  logger: true
then_test: false
origin:
  working_dir: /samples
  ckpt_path: null
  format_version: 1
