#!/bin/sh
# Runs a command beside a one-node Slurm, as root: with_slurm.sh pytest tests/pool -k srun
# The daemons have a network with only loopback, and a process namespace that ends with the command.
# Needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
set -eu
if [ $$ != 1 ]; then
    exec unshare --net --uts --pid --fork --kill-child --mount-proc sh "$0" "$@"
fi
ip link set lo up
# With 127.0.0.1 alone, getaddrinfo tells Slurm that there is no IPv4.
ip address add 127.0.0.2/8 dev lo
hostname localhost
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
chmod 755 "$state"
mungekey --create --keyfile "$state/key"
munged --force --key-file "$state/key" --socket "$state/munge" --pid-file "$state/munge.pid" \
    --log-file "$state/munge.log" --seed-file "$state/munge.seed"
export SLURM_CONF="$state/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES
END
slurmctld
slurmd
timeout 120 srun true || { tail "$state"/*.log; exit 1; }
"$@"
