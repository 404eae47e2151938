#!/usr/bin/env bash
# Runs steps.py on two network namespaces joined by a capped link. Needs root and iproute2.
# Usage: capped_link.sh PYTHON RATE [arguments of steps.py]
set -euo pipefail
python=$1 rate=$2
shift 2
trap 'ip netns del bench0; ip netns del bench1' EXIT
ip netns add bench0
ip netns add bench1
ip link add v0 netns bench0 type veth peer name v0 netns bench1
for node in 0 1; do
  ip -n bench$node addr add 10.78.0.$((node + 1))/24 dev v0
  ip -n bench$node link set v0 up
  ip -n bench$node link set lo up
  ip netns exec bench$node tc qdisc add dev v0 root tbf rate "$rate" burst 64kb latency 50ms
done
for node in 0 1; do
  OMP_NUM_THREADS=1 ip netns exec bench$node "$python" -m torch.distributed.run --nnodes 2 --node-rank $node \
    --master-addr 10.78.0.1 "$(dirname "$0")/steps.py" --no-peers "$@" &
  nodes+=($!)
done
for node in "${nodes[@]}"; do wait "$node"; done
