# Copies the files that standard input lists from the disc to $work, and checks them.
# Copies of this script take turns, and only the first does the work.
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
trap { [Console]::Error.WriteLine($_.Exception.GetBaseException().Message); exit 1 }
$lines = [Text.Encoding]::UTF8.GetString([Convert]::FromBase64String([Console]::In.ReadToEnd())).Split("`n") -ne ''
$null = [IO.Directory]::CreateDirectory($state)
$lock = $null
while (-not $lock) {
    try {
        $lock = [IO.File]::Open([IO.Path]::Combine($state, 'copied'), 'OpenOrCreate', 'ReadWrite', 'None')
    } catch [IO.IOException] {
        Start-Sleep -Milliseconds 500
    }
}
if ($lock.Length -gt 0) { exit }

$disc = $env:SANDPOOL_DISC
for ($try = 0; -not $disc; $try++) {
    if ($try -eq 30) { throw 'no CD drive has the disc SANDPOOL' }
    if ($try) { Start-Sleep 1 }
    $drives = [IO.DriveInfo]::GetDrives() | Where-Object { $_.DriveType -eq 'CDRom' -and $_.IsReady -and $_.VolumeLabel -eq 'SANDPOOL' }
    $disc = $drives | Select-Object -First 1 -ExpandProperty Name
}
foreach ($line in $lines) {
    $name = $line.Substring(66)
    $copy = [IO.Path]::Combine($work, $name)
    [IO.File]::Copy([IO.Path]::Combine($disc, $name), $copy, $true)
    [IO.File]::SetAttributes($copy, 'Normal')
    if ((Get-FileHash -LiteralPath $copy).Hash -ne $line.Substring(0, 64)) { throw "the copy of $name has another hash" }
}
$lock.WriteByte(1)
$lock.Close()
