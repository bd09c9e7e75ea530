#!/usr/bin/env bash
# Starts a one-node Slurm in the current folder, and then runs a command.
# Call it in namespaces of its own, as test_slurm.py does: it renames the host, and stops nothing.
set -euo pipefail
hostname localhost
ip link set lo up
# Slurm resolves addresses with AI_ADDRCONFIG, which counts any address but 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mkdir state spool
export SLURM_CONF=$PWD/slurm.conf
cat >"$SLURM_CONF" <<EOF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096 State=IDLE
PartitionName=all Nodes=localhost Default=YES State=UP
EOF
mungekey --keyfile=munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
  --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
"$@"
