#!/bin/bash
# Runs a command beside a real Slurm of three nodes, node[01-03], which are all this machine. It needs root.
# Everything lives in namespaces of its own: there is no network but loopback, and nothing outlives the command.
set -euo pipefail

if [[ "${1:-}" != --inside ]]; then
    for program in slurmctld slurmd sbatch ip unshare; do
        if ! PATH="$PATH:/usr/sbin" command -v "$program" >/dev/null; then
            echo "$program is missing: apt-get install --no-install-recommends slurmctld slurmd slurm-client iproute2" >&2
            exit 2
        fi
    done
    if ((EUID != 0)); then
        echo "Slurm's daemons need root. Run this under sudo." >&2
        exit 2
    fi
    folder=$(mktemp -d)
    unshare --net --uts --mount --pid --mount-proc --fork --kill-child "$0" --inside "$folder" "$@" &
    namespace=$!
    trap 'kill -KILL "$namespace" 2>/dev/null || true; rm -rf "$folder"' EXIT # unshare heeds no other signal
    wait "$namespace"
    exit
fi

folder=$2
shift 2
export PATH="$PATH:/usr/sbin" SLURM_CONF="$folder/slurm.conf" GRPO_LAUNCH_TEST_SLURM=1
ip link set lo up
ip address add 127.0.0.11/8 dev lo # Slurm resolves no name on a machine whose only address is 127.0.0.1
hostname localhost
printf '127.0.0.1 localhost\n127.0.0.11 node01\n127.0.0.12 node02\n127.0.0.13 node03\n' >"$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts

# Slurm wants a device file for each GPU, and numbers a node's GPUs by them.
for gpu in 0 1; do mknod "$folder/gpu$gpu" c 1 3; done
echo "Name=gpu File=$folder/gpu[0-1] Flags=nvidia_gpu_env" >"$folder/gres.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$folder
SlurmctldPidFile=$folder/slurmctld.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdSpoolDir=$folder/%n
SlurmdPidFile=$folder/%n.pid
SlurmdLogFile=$folder/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
MessageTimeout=60
NodeName=node[01-03] NodeAddr=127.0.0.1,127.0.0.1,127.0.0.1 Port=[17001-17003] CPUs=2 Gres=gpu:2
PartitionName=test Nodes=ALL Default=YES
CONF

slurmctld
for node in node01 node02 node03; do slurmd -N "$node"; done
while ((SECONDS < 60)); do
    if [[ "$(sinfo --noheader --states=idle --format=%D)" == 3 ]]; then
        "$@"
        exit
    fi
    sleep 0.5
done
echo "Slurm did not start:" >&2
tail -n 20 "$folder"/*.log >&2
exit 1
