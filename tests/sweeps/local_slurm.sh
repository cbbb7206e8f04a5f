#!/usr/bin/env bash
# Runs a command with a one-node Slurm cluster, which stops when the command exits.
#
#     tests/sweeps/local_slurm.sh ebpo sweep --slurm --cpus 1 --config quickstart --grid seed=0,1
#     tests/sweeps/local_slurm.sh bash
#
# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. The daemons run in
# private network and PID namespaces, so they are unreachable and exit with this script.
set -euo pipefail
: "${1:?usage: $0 COMMAND [ARGUMENT ...]}"

if [[ $1 != --inside ]]; then
    exec unshare --net --pid --fork --kill-child --mount-proc "$0" --inside "$@"
fi
shift

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
chmod 755 "$state" # munged requires a socket that all users can access

# Slurm resolves names with AI_ADDRCONFIG, which fails where loopback is the only address.
ip link set lo up
ip link add slurm0 type veth peer name slurm1
ip address add 10.99.0.1/24 dev slurm0
ip link set slurm0 up
ip link set slurm1 up

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its credential to expire, by default for two minutes.
AuthInfo=socket=$state/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=main Nodes=localhost Default=YES MaxTime=INFINITE State=UP
CONF

mkdir "$state/controller" "$state/node"
mungekey --create --keyfile "$state/munge.key"
munged --key-file "$state/munge.key" --socket "$state/munge.socket" \
    --pid-file "$state/munged.pid" --seed-file "$state/munged.seed" --log-file "$state/munged.log"
slurmctld
slurmd -N localhost

for _ in {1..60}; do
    if [[ $(sinfo --noheader --format=%T) == idle ]]; then
        "$@"
        exit
    fi
    sleep 0.5
done
tail "$state"/*.log >&2
echo "$0: Slurm did not start" >&2
exit 1
