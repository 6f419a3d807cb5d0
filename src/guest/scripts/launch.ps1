# Starts the sample on the desktop of $user if $ticket is unused, or else waits for whoever used it. Then answers.
# The payload's lines are the sample's path, its command, and the commands of `before`.

# This runs as the user, in a scheduled task. A document that goes to a program which is open already gives no process.
$supervisor = {
    function Save-Note($name, $text) { [IO.File]::WriteAllText([IO.Path]::Combine($PSScriptRoot, $name), $text) }
    $program, $words, $folder = Import-Clixml -LiteralPath ([IO.Path]::Combine($PSScriptRoot, 'command'))
    try { $process = Open-Program $program $words $folder } catch {
        Save-Note 'answer' "sandpool refused Windows says: $($_.Exception.GetBaseException().Message)"
        exit
    }
    Save-Note 'answer' 'sandpool started'
    if ($process) { $process.WaitForExit(); Save-Note 'exit' "$($process.ExitCode)" }
}

function Wait-Until([int]$seconds, $isSo) {
    for ($waited = 0; -not (& $isSo); $waited++) {
        if ($waited -ge $seconds * 4) { return $false }
        Start-Sleep -Milliseconds 250
    }
    $true
}

function Test-Answered { (New-Object IO.FileInfo (Get-Note 'answer')).Length -gt 0 }

function Get-Fault($sample, $program) {
    if (-not [IO.File]::Exists($sample)) { return 'something in the guest has removed it, perhaps Defender; turn that off in the template' }
    $file = New-Object IO.BinaryReader ([IO.File]::OpenRead($sample))
    $magic = [BitConverter]::ToString($file.ReadBytes(4))
    $file.Close()
    if (-not $magic) { return 'it is an empty file' }
    if ($program -ne $sample) { return }
    # Explorer would show an archive and run nothing. Office's documents are zips too, but have other extensions.
    if ($magic -eq '50-4B-03-04' -and [IO.Path]::GetExtension($sample) -in '.zip', '') {
        return 'it is a zip archive; submit what is in it, or name a program for it in detonate.command'
    }
    if (-not [IO.Path]::HasExtension($sample)) { return 'its name has no extension, so Windows cannot open it; rename it' }
    if ([IO.Path]::GetExtension($sample) -in '.ps1', '.dll', '.txt') {
        return 'Windows does not run such a file when it is opened; name a program for it in detonate.command'
    }
}

# Returns why the sample has not been started, if it has not.
function Start-Sample {
    $clock = [Diagnostics.Stopwatch]::StartNew()
    $parts = [IO.Directory]::GetFiles($state, 'part.*') | Sort-Object | ForEach-Object { [IO.File]::ReadAllText($_) }
    $sample, $program, $words, $before = Read-Payload (-join $parts)
    if ($fault = Get-Fault $sample $program) { return $fault }
    $hasDesktop = { (Get-Process explorer -IncludeUserName -ErrorAction SilentlyContinue).UserName -like "*\$($user.Split('\')[-1])" }
    if (-not (Wait-Until 240 $hasDesktop)) { return "the user $user has not logged on; set up automatic logon in the template" }
    if ($fault = Invoke-Each $before) { return "in detonate.before, $fault" }
    # The controller may have given up by now, and said that the sample was not started.
    if ($clock.Elapsed.TotalSeconds -gt [int]$patience) { return 'the commands of before did not end in time' }

    $null = icacls.exe $work /grant "${user}:(OI)(CI)M" /T /Q
    Export-Clixml -LiteralPath (Get-Note 'command') -InputObject @($program, $words, $work)
    [IO.File]::WriteAllText((Get-Note 'start.ps1'), "function Open-Program {${function:Open-Program}}`n$supervisor")
    $arguments = "-NoProfile -WindowStyle Hidden -ExecutionPolicy Bypass -File `"$(Get-Note 'start.ps1')`""
    $task = @{
        TaskName = 'sandpool'
        Action = New-ScheduledTaskAction -Execute powershell.exe -Argument $arguments
        Principal = New-ScheduledTaskPrincipal -UserId $user -LogonType Interactive -RunLevel Highest
        Settings = New-ScheduledTaskSettingsSet -AllowStartIfOnBatteries -Priority 4
    }
    Register-ScheduledTask @task -Force | Start-ScheduledTask
    if (-not (Wait-Until 120 { Test-Answered })) { return 'Windows did not open it within two minutes; look for a prompt in the screenshots' }
}

$lock = Lock-File ([IO.Path]::Combine($state, "ticket.$ticket")) 'Open'
if ($lock.Length -eq 0) {
    # Through to the disk, so that a restart cannot undo it.
    $lock.WriteByte(1)
    $lock.Flush($true)
    $fault = try { Start-Sample } catch { "Windows says: $($_.Exception.GetBaseException().Message)" }
    if ($fault) { [IO.File]::WriteAllText((Get-Note 'answer'), "sandpool refused $fault") }
}
if (Test-Answered) { [Console]::Out.WriteLine([IO.File]::ReadAllText((Get-Note 'answer'))) }
