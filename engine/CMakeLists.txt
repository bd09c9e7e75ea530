temper_library(temper_portable_ops
  SOURCES ops/portable/formulas.cc ops/portable/portable_ops.cc
  DEPS wheel::torch)
add_subdirectory(ops/cuda)
add_subdirectory(../kernels/collective ${PROJECT_BINARY_DIR}/kernels/collective)

temper_library(temper_engine
  SOURCES
    formats/adapter.cc formats/export.cc formats/manifest.cc formats/output_folder.cc
    formats/safetensors.cc job/source_model.cc
    core/checksum.cc core/file.cc
    job/batches.cc job/dataset.cc job/packing.cc
    device/cpu_device.cc device/cuda_device.cc device/trace.cc
    step/planner.cc step/pools.cc
    model/activations.cc model/config.cc model/decoder.cc model/linear.cc model/lora.cc
    model/mixers.cc model/parameters.cc
    job/learning_rate.cc
    comm/nccl_communicator.cc comm/nccl_log.cc comm/rehearsal_communicator.cc
    step/schedule.cc comm/store.cc comm/store_communicator.cc
    step/engine.cc tasks/export_checkpoint.cc job/job.cc job/job_model.cc tasks/job_plan.cc
    tasks/load.cc tasks/profile.cc tasks/rehearsal.cc tasks/saver.cc tasks/stepper.cc tasks/trainer.cc
  DEPS
    temper_portable_ops temper_cuda_ops temper_collective_kernels wheel::nccl
    nlohmann_json::nlohmann_json "${TEMPER_PREFIX}/lib/libxxhash.so")

temper_program(temper-rank
  SOURCES rank/channel.cc rank/main.cc rank/messages.cc
  DEPS temper_engine temper_proto)
