(* Gives the function that waits for the job. *)
let spawn job =
  let domain = Domain.spawn job in
  fun () -> Domain.join domain

type _ Effect.t += Suspend : unit Effect.t

let suspended : (unit, unit) Effect.Deep.continuation option ref = ref None

(* Leaves [value] on the stack of a fiber that is not running. *)
let suspend value =
  try Effect.perform Suspend; ignore (Sys.opaque_identity value)
  with effect Suspend, continuation -> suspended := Some continuation
