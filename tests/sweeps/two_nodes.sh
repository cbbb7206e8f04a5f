#!/usr/bin/env bash
# Trains one run on two nodes under torchrun. The arguments are those of `ebpo fit`.
#
#     tests/sweeps/two_nodes.sh --config quickstart run_dir=runs/two-nodes
#
# Each node is a network namespace, and only a veth pair connects them. Needs root and
# iproute2. PYTHON names the interpreter.
set -euo pipefail

if [[ ${1-} != --inside ]]; then
    exec unshare --net --pid --fork --kill-child --mount-proc "$0" --inside "$@"
fi
shift

mount -t tmpfs tmpfs /run # keeps the namespace names private and temporary
ip link add link0 type veth peer name link1
for node in 0 1; do
    ip netns add "node$node"
    ip link set "link$node" netns "node$node"
    ip -n "node$node" address add "10.99.0.$((node + 1))/24" dev "link$node"
    ip -n "node$node" link set "link$node" up
    ip -n "node$node" link set lo up
done

launchers=()
for node in 0 1; do
    # gloo would otherwise advertise the hostname's address, which is a loopback address.
    GLOO_SOCKET_IFNAME=link$node ip netns exec "node$node" "${PYTHON:-python}" \
        -m torch.distributed.run --nnodes 2 --nproc-per-node 1 --node-rank "$node" \
        --master-addr 10.99.0.1 --master-port 29500 -m ebpo.fit "$@" &
    launchers+=($!)
done
for launcher in "${launchers[@]}"; do
    wait "$launcher"
done
