# Runs steps within a time limit, and records each as it goes. gpu_check.sh sources it, and sets:
#   out     the folder for NAME.log and summary.txt
#   budget  the seconds that all may take, counted from the shell's start
# status becomes 1 if a step fails, or else 3 if one runs out of time.
status=0 running="" step=""
grace=5 # seconds for a step to report after it is interrupted

record() { echo "$1: $2" | tee -a "$out/summary.txt"; }

stop() {
  if [ -n "$running" ]; then
    record "$step" "stopped from outside"
    kill -INT "$running" && wait "$running" || true
  fi
  exit 3
}
trap stop INT TERM HUP

# within NAME SHARE TOTAL COMMAND...: allows the command SHARE / TOTAL of the time that is left.
within() {
  local seconds=$(((budget - SECONDS) * $2 / $3 - grace)) started=$SECONDS code=0 verdict=passed
  step=$1
  shift 3
  if [ "$seconds" -gt 0 ]; then
    echo "== $step, at most $seconds s"
    # In the background, so that the trap can run at once. The shell would have it ignore interrupts there.
    env --default-signal=INT PYTHONUNBUFFERED=1 timeout --signal=INT --kill-after="$grace" "$seconds" "$@" \
      >"$out/$step.log" 2>&1 &
    running=$!
    wait "$running" 2>/dev/null || code=$?
    running=""
    tail -n 12 "$out/$step.log"
  fi
  if [ "$seconds" -le 0 ] || { [ "$code" -ne 0 ] && [ $((SECONDS - started)) -ge "$seconds" ]; }; then
    verdict="out of time"
    [ "$status" -ne 0 ] || status=3
    if grep -qsE "\bFAILED\b|ERROR SUMMARY: [1-9]" "$out/$step.log"; then verdict="FAILED, and out of time" status=1; fi
  elif [ "$code" -ne 0 ]; then
    verdict=FAILED status=1
  fi
  record "$step" "$verdict, $((SECONDS - started)) s"
}
