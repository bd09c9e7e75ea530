temper_library(temper_portable_ops
  SOURCES ops/portable/formulas.cc ops/portable/portable_ops.cc
  DEPS wheel::torch)
add_subdirectory(ops/cuda)
add_subdirectory(../kernels/collective ${PROJECT_BINARY_DIR}/kernels/collective)

temper_library(temper_engine
  SOURCES
    checkpoint/adapter.cc checkpoint/export.cc checkpoint/manifest.cc checkpoint/output_folder.cc
    checkpoint/safetensors.cc checkpoint/source_model.cc
    core/checksum.cc core/file.cc
    data/batches.cc data/dataset.cc data/packing.cc
    device/cpu_device.cc device/cuda_device.cc device/trace.cc
    memory/planner.cc memory/pools.cc
    model/activations.cc model/config.cc model/decoder.cc model/linear.cc model/lora.cc
    model/mixers.cc model/parameters.cc
    optim/settings.cc
    sharding/nccl_communicator.cc sharding/nccl_log.cc sharding/rehearsal_communicator.cc
    sharding/schedule.cc sharding/store.cc sharding/store_communicator.cc
    train/engine.cc train/export_checkpoint.cc train/job.cc train/job_model.cc train/job_plan.cc
    train/load.cc train/profile.cc train/rehearsal.cc train/saver.cc train/stepper.cc train/trainer.cc
  DEPS
    temper_portable_ops temper_cuda_ops temper_collective_kernels wheel::nccl
    nlohmann_json::nlohmann_json "${TEMPER_PREFIX}/lib/libxxhash.so")

temper_program(temper-rank
  SOURCES rank/channel.cc rank/main.cc rank/messages.cc
  DEPS temper_engine temper_proto)
