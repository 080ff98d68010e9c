(* Runs the plugin that PLUGIN names. It has no stubs of its own. *)

let () = Dynlink.loadfile (Sys.getenv "PLUGIN")
