"""The scheduler's decisions, as a state machine: events in, instructions out, and no I/O or clock.

Start with ``machine``. Each object owns the ones below it. Any of them may read another's public fields, but a field
is changed only by the methods of its own class::

    Machine
      Workers            who has joined, and the task that each is running
      Dispatcher         chooses each idle worker's next task
      Ending             decides when the job is over
      Budget             one for each target, if the job has a time limit
      TargetState        one for each target
        Discovery        finds the cases and their kernels
        Studies          a Study for each kernel and key, with its CaseSearch and PendingTrial objects
          EarlierCases   a study's cases from other jobs, which its winner must pass too
        AskOrder         which study's strategy to ask for configs next
        TrialQueue       trials that wait for a device
        CompileQueue     trials that wait for a compile
        Doubts           trials that wait to learn whose fault their errors are
        FinalsQueue      studies that wait for their final
        Confirmations    cases whose kernels' winners are to be checked together
        OperationTimes   the times from those checks, until the winners are settled
        Costs            how long trials and finals take

``invariants`` says what holds between these after every step.
"""
